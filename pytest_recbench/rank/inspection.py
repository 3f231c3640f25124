"""What TorchRec objects say about a step, read without importing TorchRec."""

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
    """Of a DistributedModelParallel, or of a module that holds some."""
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
    """Of the models that a program has sharded, wherever it keeps them."""
    plans = list(map(describe_plan, _instances(_classes(_MODELS, "DistributedModelParallel"))))
    if not plans:  # TorchRec's `shard_modules` puts no such wrapper around its work.
        modules = _instances(_classes("torchrec.distributed.types", "ShardedModule"))
        tables = [getattr(module, "module_sharding_plan", {}) for module in modules]
        plans = [{name: _describe_table(one) for name, one in plan.items()} for plan in tables]
    joint: Plan = {}
    for plan in sorted(plans, key=repr):
        joint |= with_unique_names(plan, joint)
    return joint


def with_unique_names(plan: Plan, earlier: Plan) -> Plan:
    """Two models of one class have the same table names."""
    suffix = f" ({len(earlier)})" if plan.keys() & earlier.keys() else ""
    return {table + suffix: sharding for table, sharding in plan.items()}


def pipeline_classes() -> list[type]:
    return _classes(f"{_PIPELINES}.train_pipelines", "TrainPipeline")


def live_pipelines() -> list[object]:
    """TorchRec's, wherever the test keeps them."""
    return _instances(pipeline_classes())


def accumulation_period() -> int:
    """After how many calls of `progress` the work of TorchRec's gradient accumulation repeats."""
    wrappers = _classes(f"{_PIPELINES}.gradient_accumulation", "GradientAccumulationWrapper")
    return math.lcm(*map(accumulated_steps, _instances(wrappers)))


def _classes(module: str, name: str) -> list[type]:
    """That class and all that derive from it, if it has been imported."""
    classes = list(filter(None, [getattr(sys.modules.get(module), name, None)]))
    for known in classes:
        classes += known.__subclasses__()
    return classes


def _instances(classes: list[type]) -> list[object]:
    # From the few classes to their instances, which is quicker than going through every object.
    found = gc.get_referrers(*classes) if classes else []
    return [one for one in found if type(one) in classes]
