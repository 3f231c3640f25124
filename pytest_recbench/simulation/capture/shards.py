"""The memory that TorchRec's plans give each rank."""

import gc
import re
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.distributed.types import ShardingEnv2D
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS

from pytest_recbench._compat.torchrec_internals import env_of, table_groups_by_rank
from pytest_recbench.simulation.graph import Shard
from pytest_recbench.workloads.torchrec.optimizer_states import states_of

_SHARDINGS = {
    "Tw": "table_wise",
    "Rw": "row_wise",
    "Cw": "column_wise",
    "TwRw": "table_row_wise",
    "TwCw": "table_column_wise",
    "Grid": "grid_shard",
    "Dp": "data_parallel",
}


def find_shards() -> list[Shard]:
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
    """In 2D parallel, a position within the sharding group is held by one rank of each replica."""
    if not isinstance(env, ShardingEnv2D):
        return [position]
    return [group[position] for group in env.device_mesh.mesh.tolist() if position < len(group)]


def cache_share(table: Any) -> float:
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
