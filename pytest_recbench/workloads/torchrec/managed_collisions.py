"""Adding TorchRec's managed collisions (ZCH) in front of a built-in model's tables."""

import math
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor
from torchrec.modules import hash_mc_evictions, mc_embedding_modules, mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.settings.tables import TableSpec, table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.models import META

_LONGEST_CYCLE = 100
"""Longer eviction intervals stay out of the cycle, or counting would take thousands of steps."""
_BY_REMAINDER = 0
"""The `input_hash_size` with which TorchRec assigns ids to ranks by their remainder."""
_SORTED_POLICIES = {
    "lru": mc_modules.LRU_EvictionPolicy,
    "lfu": mc_modules.LFU_EvictionPolicy,
    "distance_lfu": mc_modules.DistanceLFU_EvictionPolicy,
}
_HASHED_POLICIES = {
    "lru": hash_mc_evictions.HashZchEvictionPolicyName.LRU_EVICTION,
    "ttl": hash_mc_evictions.HashZchEvictionPolicyName.SINGLE_TTL_EVICTION,
}


def managed_tables(settings: Settings) -> dict[str, TableSpec]:
    return {spec.name: spec for spec in table_specs(settings) if spec.zch.name != "none"}


def eviction_cycle(settings: Settings) -> int:
    """Return the number of steps after which the tables' evictions repeat."""
    intervals = (spec.zch.interval for spec in managed_tables(settings).values())
    return math.lcm(*(interval for interval in intervals if interval <= _LONGEST_CYCLE))


def remarks_on_intervals(settings: Settings) -> list[str]:
    """Return a note for the user if an eviction interval is too long to be part of the cycle."""
    longest = max((spec.zch.interval for spec in managed_tables(settings).values()), default=0)
    remark = f"zch gives out no rows before step {longest}; until then a rank's ids share one row"
    return [remark] if longest > _LONGEST_CYCLE else []


def check_managed_collisions(settings: Settings, ranks: int) -> None:
    support = DEVICE_TYPES[settings.device].embeddings
    for spec in managed_tables(settings).values():
        hashed, buckets = spec.zch.name == "hashed", spec.zch.buckets or ranks
        if hashed and not support.trains_hashed_zch:
            raise UnsupportedError(
                f"zch hashed cannot run on {settings.device}, where fbgemm::zero_collision_hash "
                "cannot insert ids. Use zch=sorted, or simulate GPUs"
            )
        if settings.optimizer.name == "rowwise_adagrad" and not support.resets_rowwise_state:
            raise UnsupportedError(
                f"zch with rowwise_adagrad cannot run on {settings.device}, which lacks "
                "fbgemm::reset_weight_momentum"
            )
        for name, given in (
            ("variable_batch", settings.variable_batch),
            ("an eval pipeline, which maps no ids", settings.pipeline.name.startswith("eval")),
            ("replicas", settings.replicas > 1),
        ):
            if given:
                raise UnsupportedError(f"zch cannot run with {name}")
        if hashed and (buckets % ranks or spec.rows % buckets):
            raise RecbenchError(
                f"zch hashed needs the buckets of {spec.name}, {buckets}, to be a multiple of the "
                f"{ranks} ranks, and to divide its {spec.rows} rows. Change buckets, rows or scale"
            )


def manage_collisions(model: nn.Module, specs: Mapping[str, TableSpec], ranks: int) -> None:
    """Replace each collection of these tables by one that maps its ids to rows first."""
    for name, child in model.named_children():
        if not isinstance(child, EmbeddingBagCollection | EmbeddingCollection):
            manage_collisions(child, specs, ranks)
            continue
        pooled = isinstance(child, EmbeddingBagCollection)
        tables = child.embedding_bag_configs() if pooled else child.embedding_configs()
        plain = [table.name for table in tables if table.name not in specs]
        if len(plain) == len(tables):
            continue
        if plain:
            raise RecbenchError(
                f"{plain[0]} has no zch, and shares a collection with tables that do. TorchRec "
                "manages all of a collection's tables or none, so give it zch too"
            )
        mappers = {table.name: _mapper(specs[table.name], ranks) for table in tables}
        kind = (
            mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
            if pooled
            else mc_embedding_modules.ManagedCollisionEmbeddingCollection
        )
        managed = kind(child, mc_modules.ManagedCollisionCollection(mappers, tables))
        setattr(model, name, _EmbeddingsOnly(managed))


def _mapper(spec: TableSpec, ranks: int) -> Any:
    zch = spec.zch
    if zch.name == "sorted":
        policy = _SORTED_POLICIES[zch.eviction]()
        return mc_modules.MCHManagedCollisionModule(
            spec.rows, META, policy, zch.interval, _BY_REMAINDER, buckets=ranks
        )
    return HashZchManagedCollisionModule(
        spec.rows,
        META,
        zch.buckets or ranks,
        zch.max_probe,
        _BY_REMAINDER,
        eviction_policy_name=_HASHED_POLICIES.get(zch.eviction),
        eviction_config=hash_mc_evictions.HashZchEvictionConfig(list(spec.features), zch.ttl),
    )


class _EmbeddingsOnly(nn.Module):
    """Wraps a managed collection to drop the remapped ids that it returns with the embeddings."""

    def __init__(self, managed: nn.Module) -> None:
        super().__init__()
        self.managed = managed

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return self.managed(features)[0]
