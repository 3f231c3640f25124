"""Running TorchRec's planner as the `planner` setting says, and checking the resulting plan."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    Topology,
    partitioners,
    proposers,
    storage_reservations,
)
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.records.platform import DEVICE_TYPES, WITH_EVERY_SHARDING, DeviceType
from pytest_recbench.settings.groups import Planner
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.vocabulary import Settings

_PROPOSERS = {
    "greedy": proposers.GreedyProposer,
    "uniform": proposers.UniformProposer,
    "grid_search": proposers.GridSearchProposer,
    "dynamic_programming": proposers.DynamicProgrammingProposer,
}
_PARTITIONERS = {
    "greedy_perf": partitioners.GreedyPerfPartitioner,
    "memory_balanced": partitioners.MemoryBalancedPartitioner,
}
_NOT_TOPOLOGY = ("partitioner", "reserved_share", "reserved_bytes")
_HINTS = {
    "grid_search": " Grid search gives up, without saying so, beyond 10,000 combinations of "
    "tables' choices. Constrain them, or use another proposer.",
    "uniform": " The uniform proposer needs one sharding type that suits every table.",
}
_REDUCE_SCATTERED = ("row_wise", "table_row_wise", "grid_shard")
_BY_HOST = ("table_row_wise", "table_column_wise", "grid_shard")


class NoPlanError(RecbenchError):
    """The planner found no way to place the tables."""

    pass


@dataclass(frozen=True)
class Target:
    """What a plan is made for: the ranks, their kind of device, and the bytes that each has."""

    size: int
    per_host: int
    device: DeviceType
    memory: int | None


def make_plan(
    module: nn.Module,
    sharders: list[Any],
    constraints: Mapping[str, ParameterConstraints],
    options: Planner,
    *,
    target: Target,
    group: dist.ProcessGroup,
    batch_size: int | None,
) -> ShardingPlan:
    """Run the planner for `target`. Every rank of `group` must call this."""
    size, device = target.size, target.device
    hardware = {key: value for key, value in options.given().items() if key not in _NOT_TOPOLOGY}
    hardware.setdefault("local_world_size", target.per_host)
    if size % hardware["local_world_size"] or hardware.get("pod_size", 1) > size:
        raise RecbenchError(f"planner: {hardware} does not suit {size} ranks")
    if device.accelerator:
        hardware.setdefault("hbm_cap", target.memory)
    elif options.proposer == "dynamic_programming":
        raise UnsupportedError(
            f"planner dynamic_programming divides up GPU memory; {device.name} has none"
        )
    else:
        named = {kind for table in constraints.values() for kind in table.sharding_types or []}
        sharders = [_for_cpu(sharder, named) for sharder in sharders]
    with warnings.catch_warnings():
        # The planner warns about its own default reservation.
        warnings.filterwarnings("ignore", "HeuristicalStorageReservation", FutureWarning)
        topology = Topology(world_size=size, compute_device=device.name, **hardware)
        planner = EmbeddingShardingPlanner(
            topology,
            batch_size,
            constraints=dict(constraints) or None,
            proposer=None if options.proposer == "auto" else _PROPOSERS[options.proposer](),
            partitioner=_PARTITIONERS[options.partitioner](),
            storage_reservation=_reservation(options, topology),
        )
    try:
        return planner.collective_plan(module, sharders, group)
    except PlannerError as error:
        hint = _HINTS.get(options.proposer, "")
        raise NoPlanError(f"TorchRec's planner found no plan.{hint} {error}") from None


def _reservation(options: Planner, topology: Topology) -> Any:
    share = options.reserved_share
    if options.reserved_bytes is not None:
        # Convert to a share of GPU memory, since TorchRec 1.6 cannot reserve a number of bytes.
        # A CPU rank has no such memory, and reserves nothing.
        memory = topology.devices[0].storage.hbm
        share = min(1.0, options.reserved_bytes / memory) if memory else 0.0
    return None if share is None else storage_reservations.FixedPercentageStorageReservation(share)


def _for_cpu(sharder: Any, named: set[str]) -> Any:
    """Return a copy of the sharder that offers the planner what really runs on CPU.

    TorchRec leaves out the row-wise types there, which are all that managed collisions have. Their
    sharders also offer kernels that need a GPU.
    """

    def compute_kernels(sharding_type: str, compute_device_type: str) -> list[str]:
        offered = sharder.compute_kernels(sharding_type, compute_device_type)
        return [kernel for kernel in offered if not kernel.startswith(("fused_uvm", "key_value"))]

    def sharding_types(compute_device_type: str) -> list[str]:
        usual = sharder.sharding_types(compute_device_type)
        every = sharder.sharding_types(WITH_EVERY_SHARDING.name)
        types = [kind for kind in every if kind in usual or kind in named or not usual]
        sequence = sharder.module_type.__name__.endswith("EmbeddingCollection")
        return [kind for kind in types if not (sequence and kind == "data_parallel")]

    offering = copy.copy(sharder)
    offering.sharding_types, offering.compute_kernels = sharding_types, compute_kernels
    return offering


def planned_tables(plan: ShardingPlan) -> Iterator[tuple[str, Any]]:
    """Yield the name and the `ParameterSharding` of each table in the plan."""
    for tables in plan.plan.values():
        yield from tables.items()


def check_constraints(plan: ShardingPlan, wanted: Mapping[str, ParameterConstraints]) -> None:
    """Raise if the plan gives a table a sharding type or kernel that `wanted` rules out."""
    for name, planned in planned_tables(plan):
        constraint = wanted.get(name, ParameterConstraints())
        for got, asked in (
            (planned.sharding_type, constraint.sharding_types),
            (planned.compute_kernel, constraint.compute_kernels),
        ):
            if asked and got not in asked:
                raise RecbenchError(
                    f"the plan makes table {name} {got}, but the test asks for "
                    f"{' or '.join(asked)}. Change the plan, or the setting or constraint."
                )


def check_can_run(
    plan: ShardingPlan, settings: Settings, per_host: int, *, built_in: bool, on_gpus: bool
) -> None:
    """Refuse a plan that would not run as the settings say.

    In most of these cases TorchRec would do something else, with at most a line in its log.
    """
    fp16_tables = (
        {s.name for s in table_specs(settings) if s.dtype == "fp16"} if built_in else set()
    )
    variable = built_in and settings.variable_batch
    limited = not DEVICE_TYPES[settings.device].embeddings.full_variable_batch
    if variable and limited:
        _check_one_kernel_a_rank(plan, settings)
    layout = settings.planner.local_world_size
    for name, planned in planned_tables(plan):
        kind = planned.sharding_type
        if planned.compute_kernel == "key_value" and not _has_key_value_store():
            raise UnsupportedError(
                f"kernel key_value, for table {name}, needs an FBGEMM that was built with RocksDB, "
                "and the published wheels are not. Use fused_uvm_caching, or build FBGEMM so"
            )
        if settings.comm_dtype in ("fp8", "mx4") and kind in _REDUCE_SCATTERED:
            obstacle = f"comm_dtype {settings.comm_dtype}"
        elif name in fp16_tables and planned.compute_kernel == "dense":
            obstacle = "dtype fp16"
        elif variable and kind == "grid_shard":
            obstacle = "variable_batch"
        elif variable and limited and kind in (*_REDUCE_SCATTERED, "data_parallel"):
            obstacle = f"variable_batch on {settings.device}"
        elif layout not in (None, per_host) and (kind in _BY_HOST or on_gpus):
            # TorchRec takes a shard's GPU to be its rank modulo the layout.
            obstacle = f"a planned local_world_size of {layout}, which is not the real one,"
        else:
            continue
        raise UnsupportedError(f"{obstacle} cannot run with {kind}, for table {name}")


def _has_key_value_store() -> bool:
    try:
        return bool(torch.classes.fbgemm.EmbeddingRocksDBWrapper)
    except RuntimeError:
        return False


def _check_one_kernel_a_rank(plan: ShardingPlan, settings: Settings) -> None:
    kinds = {spec.name: (spec.dtype, spec.pooling) for spec in table_specs(settings)}
    first: dict[tuple[str, str, int], str] = {}
    for path, tables in plan.plan.items():
        for name, planned in tables.items():
            for rank in planned.ranks or ():
                other = first.setdefault((path, planned.sharding_type, rank), name)
                if kinds[other] != kinds[name]:
                    raise UnsupportedError(
                        f"variable_batch on {settings.device} cannot run with tables of several "
                        f"dtypes or poolings on one rank, such as {other} and {name}"
                    )
