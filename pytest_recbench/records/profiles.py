"""A summary of where a step's time went, small enough to store in a report."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

ActivityKind = Literal["compute", "host", "communication"]
"""`host` is Python, and on CUDA all that the host does while the GPU idles."""
SPENT_ON = ("compute", "host", "communication", "waiting")
MOST_ACTIVITIES = 150


class Activity(BaseModel):
    """One thing that a step spends time on. Its figures are per step, on the rank with the most."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: ActivityKind
    phase: str
    name: str = ""
    """A layer or a collective."""
    place: str = ""
    """The user's file and line number."""
    code: str = ""
    seconds: float
    calls: float = 0
    allocated: int = 0
    kept: int = 0
    """Bytes that were never freed."""
    rank: int | None = None
    """Set if no other rank spends half as long on it."""
    operators: dict[str, float] = {}
    """The seconds of its slowest operators, by name."""


class RankProfile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    spent: dict[str, float]
    """Seconds per step, by SPENT_ON."""
    phases: dict[str, float]
    memory: list[tuple[float, int]] = []
    """Points of (seconds, peak bytes in use since the previous point)."""


class Profile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    steps: int
    breakdown: list[Activity]
    """The step's activities, longest first."""
    own_time: list[float]
    """By rank: the seconds per step that are neither communication nor waiting."""
    growth: float = 0.0
    """Bytes per step by which peak memory kept rising while it was timed."""
    thread_time: float | None = None
    """CPU seconds per timed step of Python threads other than the step's. None if not measured."""
    state: dict[str, str] = {}
    """The state of the devices: clocks, throttling, other processes."""
    ranks: list[RankProfile] = []

    @property
    def cut(self) -> float:
        """The cut-off in seconds: an activity no longer than this may be missing."""
        return self.breakdown[-1].seconds if len(self.breakdown) >= MOST_ACTIVITIES else 0.0


def thin_memory_curve(curve: Sequence[tuple[float, int]], points: int) -> list[tuple[float, int]]:
    """Downsample a (time, bytes) curve to at most `points`, keeping each interval's peak."""
    length = max(1, math.ceil(len(curve) / points))
    stretches = (curve[start : start + length] for start in range(0, len(curve), length))
    return [max(stretch, key=lambda point: point[1]) for stretch in stretches]
