"""A sharding plan: how each embedding table is divided, and where its parts are."""

from pydantic import BaseModel, ConfigDict

from pytest_recbench.units import name_ranks


class TableSharding(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    sharding: str
    kernel: str
    ranks: tuple[int, ...]
    """Those that hold a part, each once and in order. Empty if the plan names none."""
    shards: int
    """More than there are ranks if some rank holds several."""

    def __str__(self) -> str:
        words = [self.sharding, self.kernel]
        if self.shards > len(self.ranks):
            words.append(f"{self.shards} shards")
        if self.ranks:
            words.append(name_ranks(self.ranks))
        return ", ".join(words)


Plan = dict[str, TableSharding]
"""By the table's path within the model."""
