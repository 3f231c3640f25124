"""What one rank counted, and the call sites that the counts come from."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel, ConfigDict

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


class Line(BaseModel):
    """A line of source."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    file: str
    """Relative to the project, or for a library's line to the folder that it is installed in."""
    number: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}".removesuffix(": ")


class Site(BaseModel):
    """A call site, with what it adds to a counter."""

    model_config = ConfigDict(extra="forbid")

    line: Line | None = None
    """The innermost of the user's lines that was running."""
    library: Line | None = None
    """For a collective or a host read, the innermost line of a library other than torch."""
    parts: dict[str, float]
    """The amount per step, by operator or kind. In a reading it is the mean of the ranks."""
    shapes: dict[str, str] = {}
    """For `ops`: the input shapes that the step first meets here, by operator and argument."""

    @property
    def total(self) -> float:
        return sum(self.parts.values())


class RankCount(BaseModel):
    """One counter on one rank, over the passes of one launch."""

    passes: Sequence[Mapping[str, float]]
    """Each pass's total, by part. A part without a name is not shown."""
    steps: int = 1
    """The number of steps in a pass."""
    first_in_a_row: int = 0
    """The index from which the passes are consecutive, with no other steps between them."""
    sites: list[Site] = []
    free: list[str] = []
    """The parts that cost nothing, such as views among the operators."""
    backward: float | None = None
    """For `ops`: how many of each step's operators run in a backward pass."""

    @classmethod
    def constant(cls, value: int) -> "RankCount":
        """Return a count of a single value, for a metric that is not per step."""
        return cls(passes=[{"": value}])

    def followed_by(self, later: "RankCount") -> "RankCount":
        """Return `later` with this count's passes put before its own."""
        passes, free = [*self.passes, *later.passes], sorted({*self.free, *later.free})
        changes = {"passes": passes, "first_in_a_row": len(self.passes), "free": free}
        return later.model_copy(update=changes)
