"""Sharding a module as the settings and the user's constraints say."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from pytest_recbench.errors import RecbenchError, UnsupportedError, unknown_name
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.device_types import DEVICE_TYPES, WITH_EVERY_SHARDING, DeviceType
from pytest_recbench.settings.groups import SparseOptimizer
from pytest_recbench.units import plural, quantity
from pytest_recbench.workloads.torchrec import plan_checks
from pytest_recbench.workloads.torchrec.fsdp import FullyShardedDense
from pytest_recbench.workloads.torchrec.planning import NoPlanError, Target, make_plan
from pytest_recbench.workloads.torchrec.replicas import group_layout, replicate
from pytest_recbench.workloads.torchrec.sharders import drop_log_noise, make_sharders


def shard_module(
    module: nn.Module,
    state: TestState,
    *,
    sharders: Sequence[Any] | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    plan: ShardingPlan | None = None,
    built_in: bool = False,
    **dmp_kwargs: Any,
) -> DistributedModelParallel:
    drop_log_noise()
    settings, world = state.usage.view, state.world
    env = dmp_kwargs.pop("env", None) or ShardingEnv.from_process_group(world.group)
    device = torch.device(dmp_kwargs.pop("device", None) or world.device.torch)
    target = world.device.planning_device(device)
    # A test may name a device that computes nothing, such as `meta`.
    target_type = DEVICE_TYPES.get(target.type, world.device.description)
    if sharders is None:
        sharders = make_sharders(settings.optimizer, settings.comm_dtype, target, target_type)
    elif (settings.optimizer, settings.comm_dtype) != (SparseOptimizer(), "fp32"):
        raise RecbenchError(
            "the optimizer and comm_dtype settings act through the sharders, and the test passes "
            "its own. Drop the settings, or sharders=[...]."
        )
    sharders = list(sharders)
    tables = list(_tables(module, sharders))
    if not tables:
        raise RecbenchError(
            f"{type(module).__name__} holds no embedding collection that the sharders know. "
            "Use EmbeddingBagCollection or EmbeddingCollection, or pass sharders=[...]."
        )
    # The built-in model's constraints hold the settings already, and a table's `auto` stands.
    defaults = ("auto", "auto") if built_in else (settings.sharding, settings.kernel)
    layout = group_layout(settings, env.world_size)
    where = Target(*layout, target_type, world.device.total_memory())
    wanted = _constraints(tables, constraints or {}, defaults, where)
    if plan is None:
        _refuse_unsupported(tables, wanted, target_type)
        start, size = time.perf_counter(), settings.batch_size if built_in else None
        try:
            plan = make_plan(
                module,
                sharders,
                wanted,
                settings.planner,
                target=where,
                group=env.process_group,
                batch_size=size,
            )
        except NoPlanError as error:
            raise RecbenchError(f"{error}\n\n{_largest(tables, wanted, where)}") from None
        state.add_time("planning", time.perf_counter() - start)
    plan_checks.check_constraints(plan, wanted)
    on_gpus = state.world.device.description.accelerator and state.world.has_peers
    plan_checks.check_can_run(plan, settings, where.per_host, built_in=built_in, on_gpus=on_gpus)
    if settings.dense_sharding == "fsdp2":
        if "data_parallel_wrapper" in dmp_kwargs or not dmp_kwargs.get("init_data_parallel", True):
            raise RecbenchError(
                "dense_sharding=fsdp2 wraps the dense layers, and the test does that its own way. "
                "Drop the setting, or the argument to shard(...)."
            )
        dmp_kwargs["data_parallel_wrapper"] = FullyShardedDense()
    if settings.replicas > 1 and not built_in:
        state.notes.append("replicas are averaged only where the step calls the model's sync()")
    if settings.replicas > 1:
        model = replicate(module, env, device, plan, layout, sharders=sharders, **dmp_kwargs)
    else:
        model = DistributedModelParallel(module, env, device, plan, sharders, **dmp_kwargs)
    state.record_plan(model)
    return model


@dataclasses.dataclass(frozen=True)
class _Table:
    name: str
    dim: int
    bytes: int
    sharder: Any


def _tables(module: nn.Module, sharders: list[Any]) -> Iterator[_Table]:
    sharder = next((s for s in reversed(sharders) if s.module_type is type(module)), None)
    if sharder is None:
        for child in module.children():
            yield from _tables(child, sharders)
        return
    for name, weight in sharder.shardable_parameters(module).items():
        yield _Table(name, weight.shape[1], weight.numel() * weight.element_size(), sharder)


def _largest(
    tables: list[_Table], wanted: Mapping[str, ParameterConstraints], target: Target
) -> str:
    def describe(table: _Table) -> str:
        kinds = wanted.get(table.name, ParameterConstraints()).sharding_types or ["auto"]
        return f"{table.name} {quantity(table.bytes, 'B')} ({' or '.join(kinds)})"

    named = map(describe, sorted(tables, key=lambda table: -table.bytes)[:5])
    total = quantity(sum(table.bytes for table in tables), "B")
    each = f" of {quantity(target.memory, 'B')}" if target.memory else ""
    devices = plural(target.size, "device")
    return f"{total} of tables, for {devices}{each}. The largest: {', '.join(named)}"


def _constraints(
    tables: list[_Table],
    given: Mapping[str, ParameterConstraints],
    defaults: tuple[str, str],
    target: Target,
) -> dict[str, ParameterConstraints]:
    """The user's constraints, with the settings for whatever they leave open."""
    names = {table.name for table in tables}
    if unknown := given.keys() - names:
        raise RecbenchError(f"constraints: {unknown_name('table', min(unknown), names)}")
    (sharding, kernel), world_size, local = defaults, target.size, target.per_host
    pieces = {
        "column_wise": world_size,
        "table_column_wise": local,
        "grid_shard": world_size // local,
    }
    wanted = {}
    for table in tables:
        constraint = dataclasses.replace(given.get(table.name, ParameterConstraints()))
        if kernel != "auto" and not constraint.compute_kernels:
            constraint.compute_kernels = [kernel]
        if sharding != "auto" and not constraint.sharding_types:
            constraint.sharding_types = [sharding]
        kinds = constraint.sharding_types or []
        if len(kinds) == 1 and kinds[0] in pieces and constraint.min_partition is None:
            # TorchRec's default of 128 columns a shard would leave most tables in one piece.
            constraint.min_partition = max(4, table.dim // pieces[kinds[0]])
        if kinds == ["grid_shard"] and local == world_size:
            raise UnsupportedError("grid_shard needs several hosts; on one, use row_wise")
        if table.name in given or constraint != ParameterConstraints():
            wanted[table.name] = constraint
    return wanted


def _refuse_unsupported(
    tables: list[_Table], wanted: Mapping[str, ParameterConstraints], device: DeviceType
) -> None:
    for table in tables:
        constraint = wanted.get(table.name, ParameterConstraints())
        offered = table.sharder.sharding_types(WITH_EVERY_SHARDING.name)
        types = [kind for kind in constraint.sharding_types or offered if kind in offered]
        kernels = {k for kind in types for k in table.sharder.compute_kernels(kind, device.name)}
        sequence = table.sharder.module_type.__name__.endswith("EmbeddingCollection")
        if sequence and not device.embeddings.dense_sequence_kernel:
            kernels.discard("dense")
        if not kernels.intersection(constraint.compute_kernels or kernels):
            asked = [*(constraint.sharding_types or []), *(constraint.compute_kernels or [])]
            raise UnsupportedError(
                f"{' with '.join(asked)} cannot run on {device.name} for table {table.name} "
                f"of {table.sharder.module_type.__name__}"
            )
