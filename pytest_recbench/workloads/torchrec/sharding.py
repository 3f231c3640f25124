"""Sharding a module as the settings and the user's constraints say.

This includes FSDP2 in place of DistributedDataParallel for the dense layers, and 2D parallel, in
which each table is sharded within a group of ranks and replicated across the groups.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DataParallelWrapper, DMPCollection
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import ShardedModule, ShardingEnv, ShardingPlan

from pytest_recbench._compat.dmp_collection import building_on_cpu
from pytest_recbench.errors import RecbenchError, UnsupportedError, unknown_name
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.platform import DEVICE_TYPES, WITH_EVERY_SHARDING, DeviceType
from pytest_recbench.settings.groups import SparseOptimizer
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.units import plural, quantity
from pytest_recbench.workloads.torchrec import planning
from pytest_recbench.workloads.torchrec.planning import NoPlanError, Target, make_plan
from pytest_recbench.workloads.torchrec.sharders import drop_log_noise, make_sharders

_SYNCED_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")


class FullyShardedDense(DataParallelWrapper):  # type: ignore[misc]
    """Makes one FSDP2 unit of each of the largest modules that hold no sharded table."""

    def wrap(self, dmp: DistributedModelParallel, env: ShardingEnv, device: torch.device) -> None:
        parts = list(_dense_parts(dmp.module.to(device)))
        if not parts:
            raise UnsupportedError("dense_sharding fsdp2: the model has no dense layers")
        mesh = DeviceMesh.from_group(env.process_group, device.type)
        for part in parts:
            # Each part is a root, and by default a root keeps its whole weights until backward.
            fully_shard(part, mesh=mesh, reshard_after_forward=True)


def _dense_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, ShardedModule):
        return
    # FSDP2 gathers weights in `forward`, which containers do not have.
    container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if container or any(isinstance(inner, ShardedModule) for inner in module.modules()):
        for name, _ in module.named_parameters(recurse=False):
            raise UnsupportedError(
                f"dense_sharding fsdp2 cannot shard {type(module).__name__}.{name}, since that "
                "module also holds tables. Move the parameter into a module of its own"
            )
        for child in module.children():
            yield from _dense_parts(child)
    elif next(module.parameters(), None) is not None:
        yield module


def group_layout(settings: Settings, world_size: int) -> tuple[int, int]:
    """Return how many ranks share one copy of the tables, and how many of those share a host."""
    replicas, local = settings.replicas, get_local_size(world_size)
    if world_size % replicas:
        raise UnsupportedError(f"replicas={replicas} must divide the number of ranks, {world_size}")
    if replicas > 1 and settings.optimizer.name not in _SYNCED_OPTIMIZERS:
        raise UnsupportedError(
            f"replicas cannot run with optimizer {settings.optimizer.name}, whose state TorchRec "
            f"cannot average; {', '.join(_SYNCED_OPTIMIZERS)} can"
        )
    # TorchRec assigns neighbouring ranks to different groups.
    return world_size // replicas, 1 if local % replicas else local // replicas


def replicate(
    module: nn.Module,
    env: ShardingEnv,
    device: torch.device,
    plan: ShardingPlan,
    layout: tuple[int, int],
    **options: Any,
) -> DMPCollection:
    """Shard the module for 2D parallel. `layout` is the result of `group_layout`."""
    size, per_host = layout
    with building_on_cpu() if device.type == "cpu" else contextlib.nullcontext():
        return DMPCollection(
            module,
            device,
            plan,
            env.world_size,
            size,
            env.process_group,
            node_group_size=per_host,
            **options,
        )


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
    """Shard `module` by `plan`, or by a new plan, and record the plan in `state`.

    This implements the `shard` fixture. `built_in` marks one of the plugin's own models.
    """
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
    # A built-in model's constraints include the settings. Do not override a table's own `auto`.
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
    planning.check_constraints(plan, wanted)
    on_gpus = state.world.device.description.accelerator and state.world.has_peers
    planning.check_can_run(plan, settings, where.per_host, built_in=built_in, on_gpus=on_gpus)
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
    """Describe the total size of the tables, and the largest five, for an error message."""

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
    """Return the user's constraints, with the settings filled in where they leave a choice open."""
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
