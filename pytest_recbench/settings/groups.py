"""Settings with fields of their own, such as `optimizer`. Most also accept a name alone.

The docstrings of `Group`'s subclasses are published as descriptions in the config schema.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_serializer, model_validator

from pytest_recbench.errors import unknown_name
from pytest_recbench.settings import choices
from pytest_recbench.settings.values import Amount, Count, Positive, Share


class Group(BaseModel):
    """The base of settings that have fields of their own, such as `optimizer`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    short_for: ClassVar[str | None] = None
    """The field that a bare name stands for."""

    @model_validator(mode="before")
    @classmethod
    def _from_user(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            if cls.short_for is None and value is not None:
                raise ValueError(f"expected a mapping with any of {', '.join(cls.model_fields)}")
            return {cls.short_for: value} if cls.short_for else {}
        for key in value:
            if key not in cls.model_fields:
                raise ValueError(unknown_name("key", key, cls.model_fields))
        return value

    def given(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, apart from the name."""
        fields = type(self).model_fields
        return {k: v for k, v in self if v != fields[k].default and k != self.short_for}

    @model_serializer
    def stored(self) -> Any:
        """Return the value as a baseline stores it.

        Defaults are left out, so that a field added later changes no benchmark's identity.
        """
        if self.short_for is None:
            return self.given()
        name = getattr(self, self.short_for)
        return {self.short_for: name, **self.given()} if self.given() else name


def _identifier(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("a name may hold letters, digits, _ and - only")
    return name


Name = Annotated[str, AfterValidator(_identifier)]


class Zch(Group):
    """Managed collisions: a map from more ids than there are rows, which evicts some."""

    short_for = "name"

    name: choices.ZchName = "none"
    eviction: choices.Eviction = "lru"
    ids_per_row: Annotated[Count, Field(le=10**6)] = 4
    interval: Count = 1
    buckets: Count | None = None
    max_probe: Count = 128
    ttl: Count = 1

    @model_validator(mode="after")
    def _check_options(self) -> "Zch":
        keys, policies = _ZCH_OPTIONS[self.name]
        if self.name == "none" and self.given():
            raise ValueError("give its name too: sorted or hashed")
        if spare := self.given().keys() - {"eviction", "ids_per_row", *keys}:
            raise ValueError(f"{self.name} has no {min(spare)}; remove it")
        if self.eviction == "none" and "ttl" in self.given():
            raise ValueError("ttl needs an eviction: lru or ttl")
        if self.eviction not in policies:
            raise ValueError(f"{self.name} takes the evictions {', '.join(policies)}")
        return self


_ZCH_OPTIONS = {
    "none": ((), ("lru",)),
    "sorted": (("interval",), ("lru", "lfu", "distance_lfu")),
    "hashed": (("buckets", "max_probe", "ttl"), ("lru", "ttl", "none")),
}


class Table(Group):
    """What is left out comes from the setting of the same name."""

    rows: Count | None = None
    embedding_dim: Count | None = None
    dtype: choices.DataType | None = None
    pooling: choices.Pooling | None = None
    pooling_factor: Count | None = None
    weighted: bool = False
    features: Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    sharding: choices.Sharding | None = None
    kernel: choices.Kernel | None = None
    min_partition: Count | None = None
    cache_load_factor: Share | None = None
    zch: Zch | None = None


class _Optimizer(Group):
    short_for = "name"

    lr: Amount = 0.01
    eps: Positive | None = None
    weight_decay: Amount | None = None
    momentum: Amount | None = None
    betas: tuple[Amount, Amount] | None = None


class SparseOptimizer(_Optimizer):
    name: choices.SparseOptimizerName = "sgd"


class DenseOptimizer(_Optimizer):
    name: choices.DenseOptimizerName = "sgd"
    foreach: bool | None = None
    fused: bool | None = None


class Pipeline(Group):
    """The options have the names of TorchRec's arguments."""

    short_for = "name"

    name: choices.PipelineName = "plain"
    pipeline_postproc: bool | None = None
    emb_lookup_stream: choices.LookupStream | None = None
    enable_inplace_copy_batch: bool | None = None
    enable_embedding_lookup_prefetch: bool | None = None
    free_features_storage_early: bool | None = None
    clear_data_dist_inputs: bool | None = None


class Planner(Group):
    """From `hbm_cap` on, these are the arguments of TorchRec's `Topology`."""

    short_for = "proposer"

    proposer: choices.Proposer = "auto"
    partitioner: choices.Partitioner = "greedy_perf"
    reserved_share: Amount | None = None
    reserved_bytes: Amount | None = None
    hbm_cap: Count | None = None
    ddr_cap: Count | None = None
    ssd_cap: Count | None = None
    hbm_mem_bw: Positive | None = None
    ddr_mem_bw: Positive | None = None
    ssd_mem_bw: Positive | None = None
    hbm_to_ddr_mem_bw: Positive | None = None
    intra_host_bw: Positive | None = None
    inter_host_bw: Positive | None = None
    local_world_size: Count | None = None
    pod_size: Count | None = None

    @model_validator(mode="after")
    def _one_reservation(self) -> "Planner":
        if None not in (self.reserved_share, self.reserved_bytes) or (self.reserved_share or 0) > 1:
            raise ValueError("give reserved_share, which is at most 1, or reserved_bytes")
        return self
