"""How the variants of a test with `versus=` compare with each other."""

from typing import Literal

from pytest_recbench.records.baselines import Stored

RankedBy = Literal["throughput", "bus_bandwidth", "step_time"]


class Standing(Stored):
    """One variant within a ranking."""

    id: str
    place: int
    """Variants that cannot be told apart share one, as in 1, 1, 3."""
    tied: bool
    """Whether it shares the first place with another."""
    change: float
    """How much more time it takes than the best does, for the same work."""
    interval: tuple[float, float]
    step_time: float
    value: float
    """Of the metric that the ranking is by."""
    efficiency: float | None = None
    """Over `world_size`: what a rank gets done, relative to a rank of the smallest world."""


class Ranking(Stored):
    """The variants of one test that differ in `setting`, best first."""

    setting: str
    metric: RankedBy
    ranking: list[Standing]
    left_out: dict[str, str] = {}
    """The variants that have no place, and why."""
    previous_best: str | None = None
    """The variant that was clearly better than today's best, in what the run is compared with."""
    launches: int = 0
    """Of each variant. Predictions have none."""
    notes: list[str] = []
