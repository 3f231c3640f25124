"""Resolve the settings into a list of embedding tables, with every default filled in."""

from collections import Counter
from dataclasses import dataclass

from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.groups import Table, Zch
from pytest_recbench.settings.vocabulary import Settings


@dataclass(frozen=True)
class TableSpec:
    """One embedding table, with every default filled in from the settings."""

    name: str
    features: tuple[str, ...]
    rows: int
    dim: int
    dtype: str
    pooling: str
    pooling_factor: int
    weighted: bool
    zch: Zch
    given: Table
    """The table as the user wrote it, with its sharding constraints."""

    @property
    def ids(self) -> int:
        """How many different ids its features can have."""
        return self.rows * (1 if self.zch.name == "none" else self.zch.ids_per_row)

    @property
    def bytes(self) -> int:
        return self.rows * self.dim * (4 if self.dtype == "fp32" else 2)


def table_specs(settings: Settings) -> list[TableSpec]:
    named = settings.tables
    tables = list((named if isinstance(named, dict) else _numbered(named)).items())
    tables += _numbered(settings.weighted_tables, weighted=True).items()
    unpooled = settings.model in ("ec", "sequential")
    specs = [
        TableSpec(
            name=name,
            features=table.features or (name,),
            rows=table.rows or settings.rows,
            dim=table.embedding_dim or settings.embedding_dim,
            dtype=table.dtype or settings.dtype,
            pooling="none" if unpooled else table.pooling or settings.pooling,
            pooling_factor=table.pooling_factor or settings.pooling_factor,
            weighted=table.weighted,
            zch=table.zch or settings.zch,
            given=table,
        )
        for name, table in tables
    ]
    names = {"table": [s.name for s in specs], "feature": [f for s in specs for f in s.features]}
    for kind, used in names.items():
        ((name, count),) = Counter(used).most_common(1)
        if count > 1:
            raise RecbenchError(f"tables: the {kind} {name!r} appears {count} times; rename one")
    for spec in specs:
        if spec.dtype not in ("fp32", "fp16", "bf16"):
            raise RecbenchError(
                f"tables train in fp32 or fp16, not dtype={spec.dtype}; to serve, see `quantize`"
            )
        if spec.dim % 4:
            raise RecbenchError(
                f"{spec.name} has embedding_dim={spec.dim}: FBGEMM needs a multiple of 4"
            )
        if spec.weighted and spec.pooling != "sum":
            raise RecbenchError(f"{spec.name} is weighted, which needs pooling=sum")
    return specs


def _numbered(count: int, *, weighted: bool = False) -> dict[str, Table]:
    prefix = "weighted_" if weighted else ""
    return {
        f"{prefix}table_{index}": Table(features=(f"{prefix}feature_{index}",), weighted=weighted)
        for index in range(count)
    }
