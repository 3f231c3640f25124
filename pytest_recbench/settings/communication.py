"""The settings of communication benchmarks."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.settings.groups import Group
from pytest_recbench.settings.values import LARGEST, Count, Positive, Whole, choice, parse_bytes

COMPUTE = ("matmul", "embedding")

Bytes = Annotated[
    int,
    Field(gt=0, le=LARGEST),
    BeforeValidator(parse_bytes),
    WithJsonSchema({"type": ["integer", "string"], "minimum": 1, "pattern": "^[0-9]"}),
]


def size_label(size: int) -> str:
    """Format a size in the largest unit that divides it."""
    for unit, factor in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size % factor == 0:
            return f"{size // factor}{unit}"
    return f"{size}B"


class SizeRange(Group):
    """Stands for a sweep, by a factor or by a step."""

    min: Bytes
    max: Bytes
    factor: Annotated[Count, Field(ge=2)] = 2
    step: Bytes | None = None

    def sizes(self) -> list[int] | range:
        if self.step:
            return range(self.min, self.max + 1, self.step)
        every = (self.min * self.factor**power for power in range(LARGEST.bit_length()))
        return [size for size in every if size <= self.max]

    @model_validator(mode="after")
    def _ascending(self) -> "SizeRange":
        if self.min > self.max:
            raise ValueError("min is larger than max")
        if self.step and "factor" in self.model_fields_set:
            raise ValueError("give a factor or a step, not both")
        return self


_Collective = Literal[
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "all_to_all_uneven",
    "gather",
    "scatter",
    "barrier",
    "ping_pong",
    "send_recv",
]
COLLECTIVES: tuple[str, ...] = get_args(_Collective)
_SPELLINGS = {
    **{name.replace("_", ""): name for name in ("all_reduce", "all_gather", "reduce_scatter")},
    **{name.replace("_", ""): name for name in ("all_to_all", "ping_pong", "send_recv")},
    **dict.fromkeys(["alltoallv", "all_to_allv"], "all_to_all_uneven"),
    "all_to_all_single": "all_to_all",
}


class CollectiveChoice(Group):
    short_for = "name"

    name: Annotated[_Collective, choice("collective", _Collective, **_SPELLINGS)] = "all_reduce"
    root: Whole | None = None
    skew: Annotated[Positive, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _options_apply(self) -> "CollectiveChoice":
        if self.root is not None and self.name not in ("reduce", "broadcast", "gather", "scatter"):
            raise ValueError(f"{self.name} has no root")
        if self.skew and self.name != "all_to_all_uneven":
            raise ValueError("skew is for all_to_all_uneven")
        return self


_Layout = Literal["world", "intra_host", "inter_host", "contiguous", "strided", "explicit"]


class Groups(Group):
    """Disjoint groups of equal size, which all run the collective at once."""

    short_for = "layout"

    layout: Annotated[_Layout, choice("layout", _Layout)] = "world"
    size: Count | None = None
    ranks: tuple[tuple[Whole, ...], ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _implied_layout(cls, value: Any) -> Any:
        if isinstance(value, list | tuple | int):
            raise ValueError('name a layout, or write {"size": 2} or {"ranks": [[0, 1], [2, 3]]}')
        if isinstance(value, Mapping) and value.keys() & {"size", "ranks"}:
            return {"layout": "explicit" if "ranks" in value else "contiguous", **value}
        return value

    @model_validator(mode="after")
    def _complete(self) -> "Groups":
        if (self.size is None) == (self.layout in ("contiguous", "strided")):
            raise ValueError("size goes with the layouts contiguous and strided, which need it")
        if (self.ranks is None) == (self.layout == "explicit"):
            raise ValueError("ranks takes the place of a layout")
        if self.ranks is not None:
            everyone = [rank for group in self.ranks for rank in group]
            sizes = set(map(len, self.ranks))
            if not everyone or len(set(everyone)) < len(everyone) or len(sizes) > 1:
                raise ValueError("the groups must be of one size, and share no rank")
        return self

    def members(self, world_size: int, host_size: int) -> list[list[int]]:
        """Return the ranks of each group, where a host has `host_size` ranks."""
        if self.ranks:
            if (highest := max(map(max, self.ranks))) >= world_size:
                raise RecbenchError(f"groups names rank {highest}; set world_size={highest + 1}")
            return list(map(sorted, self.ranks))
        if self.layout == "inter_host" and host_size == world_size:
            raise UnsupportedError("groups=inter_host needs several hosts")
        by_layout = {"intra_host": host_size, "inter_host": world_size // host_size}
        size = self.size or by_layout.get(self.layout, world_size)
        if world_size % size:
            raise UnsupportedError(f"{world_size} ranks cannot be divided into groups of {size}")
        count = world_size // size
        if self.layout in ("strided", "inter_host"):
            return [list(range(first, world_size, count)) for first in range(count)]
        return [list(range(first * size, (first + 1) * size)) for first in range(count)]


_OverlapName = Literal[_Collective, "matmul", "embedding", "none"]


class Overlap(Group):
    """What runs beside the collective."""

    short_for = "name"

    name: Annotated[_OverlapName, choice("overlap", _OverlapName, gemm="matmul", **_SPELLINGS)] = (
        "none"
    )
    size: Bytes | None = None
    groups: Groups | None = None
    dim: Count | None = None

    @model_validator(mode="after")
    def _options_apply(self) -> "Overlap":
        if (self.size or self.groups) and self.name in ("none", *COMPUTE):
            raise ValueError("size and groups are for a second collective")
        if self.dim and self.name != "matmul":
            raise ValueError("dim is for matmul")
        return self
