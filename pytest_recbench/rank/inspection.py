"""Finding TorchRec's sharding plans and pipelines in this process, without importing TorchRec."""

import gc
import math
import sys
from typing import Any

from pytest_recbench._compat.torchrec_internals import accumulated_steps
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import Plan, TableSharding

_MODELS = "torchrec.distributed.model_parallel"
_PIPELINES = "torchrec.distributed.train_pipeline"


def describe_plan(model: Any) -> Plan:
    """Return the sharding plan of a DistributedModelParallel, or of a module that contains some."""
    modules = model.modules() if hasattr(model, "modules") else [model]
    plans = [getattr(getattr(module, "plan", None), "plan", None) for module in modules]
    if not any(isinstance(plan, dict) for plan in plans):
        raise RecbenchError(
            f"recbench(model=...) takes a DistributedModelParallel, not {type(model).__name__}"
        )
    return {
        f"{path}.{table}".lstrip("."): _describe_table(sharding)
        for plan in plans
        if isinstance(plan, dict)
        for path, tables in plan.items()
        for table, sharding in tables.items()
    }


def _describe_table(table: Any) -> TableSharding:
    ranks = table.ranks or []
    return TableSharding(
        sharding=table.sharding_type,
        kernel=table.compute_kernel,
        ranks=tuple(sorted(set(ranks))),
        shards=len(ranks),
    )


def live_plan() -> Plan:
    """Return the combined plan of all sharded models that are alive in this process."""
    plans = list(map(describe_plan, _instances(_classes(_MODELS, "DistributedModelParallel"))))
    if not plans:  # TorchRec's `shard_modules` creates no DistributedModelParallel.
        modules = _instances(_classes("torchrec.distributed.types", "ShardedModule"))
        tables = [getattr(module, "module_sharding_plan", {}) for module in modules]
        plans = [{name: _describe_table(one) for name, one in plan.items()} for plan in tables]
    joint: Plan = {}
    for plan in sorted(plans, key=repr):
        joint |= with_unique_names(plan, joint)
    return joint


def with_unique_names(plan: Plan, earlier: Plan) -> Plan:
    """Add a suffix to the table names if they clash with `earlier`, as two models of a class do."""
    suffix = f" ({len(earlier)})" if plan.keys() & earlier.keys() else ""
    return {table + suffix: sharding for table, sharding in plan.items()}


def pipeline_classes() -> list[type]:
    return _classes(f"{_PIPELINES}.train_pipelines", "TrainPipeline")


def live_pipelines() -> list[object]:
    """Return all TorchRec train pipelines that are alive in this process."""
    return _instances(pipeline_classes())


def accumulation_period() -> int:
    """Return the period of TorchRec's gradient accumulation in calls of `progress`, or 1."""
    wrappers = _classes(f"{_PIPELINES}.gradient_accumulation", "GradientAccumulationWrapper")
    return math.lcm(*map(accumulated_steps, _instances(wrappers)))


def _classes(module: str, name: str) -> list[type]:
    """Return the named class and all its subclasses, or nothing if its module is not imported."""
    classes = list(filter(None, [getattr(sys.modules.get(module), name, None)]))
    for known in classes:
        classes += known.__subclasses__()
    return classes


def _instances(classes: list[type]) -> list[object]:
    # Asking for the classes' referrers is faster than checking every object in Python.
    found = gc.get_referrers(*classes) if classes else []
    return [one for one in found if type(one) in classes]
