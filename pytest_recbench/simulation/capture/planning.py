"""TorchRec's sharding plans in a simulation: made for the simulated devices, and run on the CPU.

`find_shards` lists the memory that those plans give each rank.
"""

import functools
import gc
import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    ModuleSharder,
    ShardingEnv2D,
    ShardingPlan,
)
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS

from pytest_recbench._compat.dmp_collection import building_on_cpu, place_on_cpu
from pytest_recbench._compat.torchrec_internals import env_of, table_groups_by_rank
from pytest_recbench.errors import UnsupportedError
from pytest_recbench.rank.inspection import pipeline_classes
from pytest_recbench.records.platform import CPU, DeviceKind
from pytest_recbench.simulation.capture.cuda import construct_on_cpu, on_cpu
from pytest_recbench.simulation.graph import Shard
from pytest_recbench.workloads.torchrec.optimizers import states_of
from pytest_recbench.workloads.torchrec.planning import planned_tables

_never_undone = ExitStack()
_SHARDINGS = {
    "Tw": "table_wise",
    "Rw": "row_wise",
    "Cw": "column_wise",
    "TwRw": "table_row_wise",
    "TwCw": "table_column_wise",
    "Grid": "grid_shard",
    "Dp": "data_parallel",
}


def install(device: DeviceKind, note: Callable[[str], None]) -> None:
    """Patch TorchRec to plan for `device` and run the plan on CPU, for the rest of the process.

    A topology of CPUs becomes one of `device`, since a program that finds no GPU here would find
    them on the real hardware. `DistributedModelParallel` plans through the same two classes if it
    is given no plan.
    """
    describe, plan = Topology.__init__, EmbeddingShardingPlanner.plan
    signature = inspect.signature(describe)

    @functools.wraps(describe)
    def of_simulated_devices(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments["compute_device"] == CPU.name != device:
            call.arguments["compute_device"] = device
            note(f"the program's own planner was given {device} in place of cpu")
        describe(*call.args, **call.kwargs)

    @functools.wraps(plan)
    def runnable_plan(*args: Any, **kwargs: Any) -> ShardingPlan:
        return _runnable(plan(*args, **kwargs))

    Topology.__init__ = of_simulated_devices
    EmbeddingShardingPlanner.plan = runnable_plan
    DistributedModelParallel.__init__ = _taking_any_plan(DistributedModelParallel.__init__)
    sharders = [ModuleSharder]
    for sharder in sharders:  # `shard_modules` calls these without a `DistributedModelParallel`.
        sharders += sharder.__subclasses__()
        if "shard" in vars(sharder):
            sharder.shard = _taking_any_plan(sharder.shard)
    construct_on_cpu(EmbeddingBagCollection, EmbeddingCollection, *pipeline_classes())
    _never_undone.enter_context(building_on_cpu())


def _taking_any_plan(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` to move plans to the CPU. A hand-written or loaded one skips the planner."""

    @functools.wraps(function)
    def with_runnable_plan(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for value in (*args, *kwargs.values()):
            if isinstance(value, EmbeddingModuleShardingPlan):
                _runnable(ShardingPlan({"": value}))
            elif isinstance(value, ShardingPlan):
                _runnable(value)
        return function(*args, **kwargs)

    return on_cpu(with_runnable_plan)


def _runnable(plan: ShardingPlan) -> ShardingPlan:
    """Place the plan's shards on the CPU, in place. Raise for a kernel that cannot be simulated."""
    for name, planned in planned_tables(plan):
        if not planned.compute_kernel.startswith(("fused", "dense")):
            raise UnsupportedError(f"kernel {planned.compute_kernel} of {name} cannot be simulated")
    place_on_cpu(plan)
    return plan


def find_shards() -> list[Shard]:
    """Return every rank's table shards, from the `EmbeddingSharding` objects in this process."""
    gc.collect()
    shardings = [thing for thing in gc.get_objects() if EmbeddingSharding in type(thing).__mro__]
    shards = [
        _shard(table, group, rank, sharding)
        for sharding in shardings
        for position, groups in enumerate(table_groups_by_rank(sharding))
        for rank in _ranks_at(position, env_of(sharding))
        for group in groups
        for table in group.embedding_tables
    ]
    return sorted(shards, key=lambda shard: (shard.rank, shard.table, shard.weights))


def _ranks_at(position: int, env: Any) -> list[int]:
    """Return the ranks at a position of the sharding group: in 2D parallel, one per replica."""
    if not isinstance(env, ShardingEnv2D):
        return [position]
    return [group[position] for group in env.device_mesh.mesh.tolist() if position < len(group)]


def cache_share(table: Any) -> float:
    """Return the fraction of a UVM table that is cached on the device."""
    return float((table.fused_params or {}).get("cache_load_factor") or UVM_CACHING_RATIO)


def _shard(table: Any, group: Any, rank: int, sharding: Any) -> Shard:
    elements, kernel = table.local_rows * table.local_cols, table.compute_kernel.value
    prefix = re.split("Pooled|Sequence", type(sharding).__name__)[0]
    shard = Shard(
        table=table.name,
        sharding=_SHARDINGS.get(prefix, prefix),
        rank=rank,
        width=table.local_cols * len(table.feature_names),
        weights=elements * DATA_TYPE_NUM_BITS[table.data_type] // 8,
        captured=kernel == "dense",
    )
    if shard.captured:
        return shard
    optimizer = (group.fused_params or {}).get("optimizer") or EmbOptimType.EXACT_SGD
    by_weight, by_row = states_of(optimizer)
    shard.optimizer_state = 4 * (by_weight * elements + by_row * table.local_rows)
    if kernel.startswith("fused_uvm"):
        shard.in_host = shard.weights + 4 * by_weight * elements
        shard.optimizer_state = 4 * by_row * table.local_rows
        shard.weights = round(shard.weights * cache_share(table)) if "caching" in kernel else 0
    return shard
