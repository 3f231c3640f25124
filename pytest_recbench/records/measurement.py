"""Details of a benchmark's timing, and the `Measurement` that `recbench(step)` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pytest_recbench.records.baselines import Stored
from pytest_recbench.records.metrics import METRICS


class RankFigures(Stored):
    """One rank's times per step and peak memory."""

    step_time: float
    cpu_time: float
    device_time: float | None = None
    peak_host_memory: int
    peak_device_memory: int | None = None


class Histogram(Stored):
    """A histogram of step times in equal bins. The last bin also counts all above `high`."""

    low: float
    high: float
    counts: list[int]


class RunTimes(Stored):
    """The step time in each block of one interleaved run."""

    candidate: list[float]
    reference: list[float]
    together: bool
    """False if one side's launch had ended before the other's began."""
    seconds: float
    """The seconds of the budget that the run used."""


class TimingDetail(Stored):
    """The timed steps of all launches, in more detail than the gate needs."""

    steps: int
    turns: int
    p50: float | None = None
    p90: float
    p99: float | None = None
    warmup_steps: int
    warmup_time: float
    ranks: list[RankFigures]
    histogram: Histogram | None = None
    runs: list[RunTimes] = []


class Transfer(Stored):
    """The size and bus factor from which a collective's bandwidths are computed."""

    bytes: int
    bus_factor: float


class OverlapDetail(Stored):
    """The seconds that two overlapping activities take, each alone and both together."""

    alone: dict[str, float]
    together: float
    share: float
    """The fraction of the shorter activity that is hidden behind the other."""


@dataclass(frozen=True)
class Measurement:
    """What `recbench(step)` returns: this launch's figures, the same on every rank.

    Times are seconds per step. They are None when the run takes no timings.
    """

    counters: dict[str, float]
    step_time: float | None = None
    p90: float | None = None
    throughput: float | None = None
    cpu_time: float | None = None
    device_time: float | None = None
    peak_memory: float | None = None
    warmup_steps: int | None = None
    p50: float | None = None
    p99: float | None = None
    setup_times: dict[str, float] = field(default_factory=dict)
    algorithm_bandwidth: float | None = None
    bus_bandwidth: float | None = None
    overlap: float | None = None
    mean_step_time: float | None = None
    data_wait: float | None = None
    setup_time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Every metric that was taken, by name."""

    @classmethod
    def of(
        cls,
        values: Mapping[str, float],
        timing: TimingDetail | None,
        setup_times: dict[str, float],
        overlap: OverlapDetail | None,
    ) -> "Measurement":
        measured: dict[str, Any] = {
            one.name: values[one.name]
            for one in fields(cls)
            if one.name in values and one.name in METRICS
        }
        return cls(
            counters={n: value for n, value in values.items() if n in METRICS and METRICS[n].exact},
            metrics=dict(values),
            **measured,
            overlap=overlap.share if overlap else None,
            setup_times=setup_times,
            **(timing.model_dump(include={"p50", "p90", "p99", "warmup_steps"}) if timing else {}),
        )
