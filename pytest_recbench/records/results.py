"""The data model of a report: benchmark results, rankings, simulations and waivers.

Results are frozen, and only `gate.results` builds them.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from pytest_recbench.records.baselines import Conditions, Entry, Reading, Stored
from pytest_recbench.records.measurement import Measurement, OverlapDetail, TimingDetail, Transfer
from pytest_recbench.records.platform import DeviceKind, Platform
from pytest_recbench.records.profiles import Profile

GONE = "its test is gone"
RankedBy = Literal["throughput", "bus_bandwidth", "step_time"]
REPORT_FORMAT = 2
Verdict = Literal["regressed", "incomparable", "inconclusive", "new", "improved", "unchanged"]
"""From worst to best."""
TestOutcome = Literal["passed", "failed", "skipped", "xfailed"]
Gap = Literal["new", "missing", "excused"]
"""Why a gated metric was not checked.

`new`: it has no reference. `missing`: it has one, but was not compared with it. `excused`: it is
exempt for a stated reason, such as an upgraded library.
"""


class Waiver(Stored):
    """The user's statement that a change is intended (an allowance), as reports show it."""

    text: str
    source: str
    """Such as `--recbench-allow`, `commit 1a2b3c4d5e6f`, or the path of an updated baseline."""

    def __str__(self) -> str:
        return f"{self.source} ({self.text})"


class Missing(Stored):
    """A benchmark that the baselines or the paired revision have, and that was not checked."""

    reason: str
    allowed_by: Waiver | None = None
    fails: bool = False
    """Whether it fails the run."""


class RankedVariant(Stored):
    """One variant within a ranking."""

    id: str
    place: int
    """Its position from 1. Variants that cannot be told apart share one, as in 1, 1, 3."""
    tied: bool
    """Whether it shares the first place with another."""
    change: float
    """How much more time it takes than the best does, for the same work."""
    interval: tuple[float, float]
    step_time: float
    value: float
    """Its value of the ranking's `metric`."""
    efficiency: float | None = None
    """In a sweep of `world_size`: a rank's work rate, relative to that in the smallest world."""


class Ranking(Stored):
    """The variants of one test that differ in `setting`, best first."""

    setting: str
    metric: RankedBy
    ranking: list[RankedVariant]
    left_out: dict[str, str] = {}
    """The variants that have no place, and why."""
    previous_best: str | None = None
    """The variant that clearly beat the current best in the baselines or the reference."""
    launches: int = 0
    """The number of launches of each variant. Zero for predictions."""
    notes: list[str] = []


class Stretch(NamedTuple):
    """The total time per step of one kind of work on a simulation's critical path."""

    phase: str
    name: str
    communicates: bool
    seconds: float

    def __str__(self) -> str:
        return (
            self.name if self.phase in ("", "other", self.name) else f"{self.name} in {self.phase}"
        )


class DeviceForecast(BaseModel):
    """The predicted compute time and memory of the ranks that one captured rank stands for."""

    model_config = ConfigDict(extra="forbid")

    ranks: str
    rank: int
    """The one of those ranks that needs the most memory. The memory figures are its own."""
    busy: float
    """Seconds of compute per step."""
    at_peak: dict[str, int]
    memory: list[tuple[float, int]]


class Simulation(BaseModel):
    """What a simulation predicts besides its metrics."""

    model_config = ConfigDict(extra="forbid")

    calibrated: bool
    room: int
    """A device's usable memory in bytes, without what is reserved."""
    memory_range: tuple[int, int] | None = None
    """The bytes that the fullest device needs: from its live tensors alone to an upper bound."""
    critical_path: list[Stretch]
    """The work on the critical path, longest first."""
    exposed_communication: float
    imbalance: float
    """How much longer the busiest rank computes than the average one."""
    devices: list[DeviceForecast]
    overflow: str | None = None


@dataclass(frozen=True)
class ComparedWith:
    """What a run is compared with."""

    kind: Literal["baselines", "revision", "environment"]
    name: str

    @property
    def paired(self) -> bool:
        return self.kind != "baselines"

    def __str__(self) -> str:
        return self.name


BASELINES = ComparedWith("baselines", "baseline")


class MetricResult(Reading):
    """A reading, with the gate's verdict on it."""

    model_config = ConfigDict(frozen=True)

    verdict: Verdict
    gated: bool
    tolerance: float
    baseline: float | None = None
    change: float | None = None
    """The estimate of value / baseline - 1; absent when the baseline is zero."""
    interval: tuple[float, float] | None = None
    interleaved: bool = False
    """Whether the verdict rests on interleaved runs, and not on stored figures."""
    judged: tuple[float, float] | None = None
    """The (reference, candidate) values compared, if they are not `baseline` and `value`."""
    detail: list[str] = []
    """What differs, or why nothing could be compared."""

    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields})


class Unchecked(Stored):
    """A metric that the gate should have checked, and could not."""

    gap: Gap
    reason: str


class Limit(Stored):
    """An absolute limit that the test sets on a metric."""

    value: float
    unit: str
    is_floor: bool
    """True for a lower limit, False for an upper one."""
    kept: bool | None
    """Whether the metric is within the limit. None if the metric was not taken."""


class Culprit(Stored):
    """A hunk of the diff that caused a failure, or is suspected of it."""

    path: str
    """The file's path within the repository."""
    line: int
    confirmed: bool
    """Whether undoing it was measured, and clearly helped."""
    diff: list[str] = []
    """Its first lines, each after `-` or `+`. None are given for a whole file."""
    cause: int = 0
    """Hunks with the same number were undone together."""
    metric: str | None = None
    values: tuple[float, float] | None = None
    """The values of `metric` without the hunk and with it."""
    share: float | None = None
    """The fraction of the regression that it explains."""


SearchEnd = Literal[
    "explained", "no further cause", "spread", "out of budget", "unsure", "does not run"
]


class SearchRecord(Stored):
    """How the search for culprits went."""

    end: SearchEnd
    since: str
    """The commit that the diff is from."""
    hunks: int
    open_hunks: int
    """The number of hunks that were still suspected when the search ended."""
    runs: int
    seconds: float
    other_differences: list[str] = []


class Observations(Stored):
    """What a trial saw besides the readings. None of it is compared with a baseline."""

    unavailable: dict[str, str] = {}
    """Metrics that could not be taken, and why."""
    unstable: dict[str, str] = {}
    """Counters that differed between launches, and the values seen."""
    unread_sweeps: list[str] = []
    """Settings that the test sweeps, and that this variant did not read."""
    step_ends_with: str | None = None
    """In a loop that the user owns, what was taken as the end of a step."""
    notes: list[str] = []
    timing: TimingDetail | None = None
    not_timed: str | None = None
    """Why its time and memory needed no comparison."""
    timed_against: str | None = None
    """The baseline's commit, if that ran beside the working tree."""
    code_changed: bool = False
    """Whether something that the benchmark reads differs from the baseline's commit."""
    transfer: Transfer | None = None
    overlap: OverlapDetail | None = None
    setup_times: dict[str, float] = {}
    """Seconds of planning, compiling and exporting, none of which is in a step."""
    straggler: int | None = None
    simulation: Simulation | None = None
    diagnosis: list[str] = []
    culprits: list[Culprit] = []
    search: SearchRecord | None = None
    measuring_time: float = 0.0

    @property
    def overflow(self) -> str | None:
        return self.simulation.overflow if self.simulation else None


class BenchmarkResult(Observations, Conditions):
    """All that is known of one benchmark in one run. Every form of report reads this alone."""

    model_config = ConfigDict(frozen=True)

    id: str
    device: DeviceKind
    world_size: int
    platform: Platform
    compared_with: ComparedWith
    verdict: Verdict
    outcome: TestOutcome | None = None
    """The test's outcome, as pytest reports it. None if that was not recorded."""
    failing: list[str] = []
    """The metrics for which the gate fails the test."""
    allowed: dict[str, Waiver] = {}
    """The metrics that would fail the test, each with the waiver that lets it pass."""
    unchecked: dict[str, Unchecked] = {}
    limits: dict[str, Limit] = {}
    differences: list[str] = []
    """How the benchmark itself differs from its reference, as in its name or its settings."""
    error: str | None = None
    """What went wrong in the test after its benchmark, such as in a fixture's teardown."""
    complete: bool = True
    """False if the test's teardown failed."""
    gate: tuple[str, ...] | None = None
    """The test's `gate` setting."""
    tolerance: dict[str, float] = {}
    """The `tolerance` setting that was in force, without the metrics that it does not name."""
    metrics: dict[str, MetricResult]
    profile: Profile | None = None

    @property
    def was_checked(self) -> bool:
        compared = any(one.gated and one.baseline is not None for one in self.metrics.values())
        return compared or any(limit.kept is not None for limit in self.limits.values())

    @property
    def broken_limits(self) -> list[str]:
        return [name for name, limit in self.limits.items() if limit.kept is False]

    def entry(self) -> Entry:
        """Return the readings and conditions alone, in the form in which a baseline holds them."""
        readings = {name: metric.reading() for name, metric in self.metrics.items()}
        return Entry(**self.conditions(), metrics=readings, profile=self.profile)

    def measurement(self) -> Measurement:
        values = {name: one.value for name, one in self.metrics.items() if not one.shardings}
        return Measurement.of(values, self.timing, self.setup_times, self.overlap)


class Report(Stored):
    """All the results of one invocation of pytest."""

    format: int
    benchmarks: list[BenchmarkResult]
    versus: list[Ranking] = []
    compared_with: ComparedWith = BASELINES
    strict: bool = False
    counters_only: bool = False
    orphans: list[str] = []
    missing: dict[str, Missing] = {}
    allowances: list[Waiver] = []
    notes: list[str] = []
    """Remarks on the run as a whole, such as an allowance that matches nothing."""
    failed_otherwise: list[str] = []
    """The ids of tests that failed and left no result."""
    no_result: dict[str, str] = {}
    """For each test on ranks that was skipped or failed before it had a result, the reason."""
    errors: list[str] = []
    """Errors that fail the run as a whole, whatever the outcomes of its tests."""
    time: datetime | None = None
    finished: bool = True
    """False during the run. It stays False if the run was interrupted or killed."""

    @property
    def failed(self) -> bool:
        failed_tests = any(result.outcome == "failed" for result in self.benchmarks)
        return bool(failed_tests or self.failed_otherwise or self.errors)
