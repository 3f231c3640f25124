"""The data model of a baseline file: readings, their conditions, and sharding plans."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
)

from pytest_recbench import redaction
from pytest_recbench.records.counts import Site
from pytest_recbench.records.metrics import (
    METRICS,
    PHASE,
    Better,
    Kind,
    Metric,
    phase_metric,
    recorded_metric,
)
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.profiles import Profile
from pytest_recbench.units import name_ranks

BASELINE_FORMAT = 3
METHOD = 1
"""The version of the measuring method. Raise it when new figures cannot be compared with old."""
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class TableSharding(BaseModel):
    """How one embedding table is sharded, and which ranks hold its shards."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    sharding: str
    kernel: str
    ranks: tuple[int, ...]
    """The ranks that hold a shard, each once and in order. Empty if the plan names none."""
    shards: int
    """The number of shards, which exceeds that of ranks if some rank holds several."""

    def __str__(self) -> str:
        words = [self.sharding, self.kernel]
        if self.shards > len(self.ranks):
            words.append(f"{self.shards} shards")
        if self.ranks:
            words.append(name_ranks(self.ranks))
        return ", ".join(words)


Plan = dict[str, TableSharding]
"""A sharding plan, keyed by each table's path within the model."""


class Stored(BaseModel):
    """The base of stored models. It rejects unknown fields, which a rewrite would lose."""

    model_config = ConfigDict(extra="forbid")


class Stalls(Stored):
    """The slow steps that the code itself causes, and over how many steps they were looked for."""

    horizon: int
    """The number of consecutive steps timed, which is the longest period that could be seen."""
    seconds: Amount = 0.0
    """What one stall costs. Zero if there is none."""
    period: int | None = None
    """The steps from one stall to the next, if they recur regularly."""


class Recording(Stored):
    """How a figure that the test gave to `recbench.record` is to be judged."""

    better: Better
    exact: bool


class Figure(Stored):
    """A metric's value, with what is needed to tell which metric it is."""

    value: Amount
    unit: str
    recorded: Recording | None = None


class Reading(Figure):
    """One metric of one benchmark."""

    outdated: bool = False
    """An earlier release measured it in another way, so it is shown and not compared."""
    first: Amount | None = None
    """The value of the first baseline, once it has been replaced."""
    launches: list[Amount] = []
    """The value in each launch."""
    sample: list[Positive] = []
    """For `step_time`: its value in each block of steps timed with no other side running."""
    calibration: Positive | None = None
    """For `step_time`: the seconds that a fixed workload took after those steps."""
    reused: bool = False
    """For `setup_time`: whether its first launch followed other tests, whose caches may help."""
    idle: Amount | None = None
    """The part of a CPU rank's peak memory that it held before any test."""
    shared: Amount | None = None
    """The part of `idle` that is libraries and other tests' files, and not this test's own."""
    children: Amount = 0.0
    """The part of a CPU rank's peak memory that its child processes hold."""
    leftovers: list[Amount] = []
    """By launch, the part of a CPU rank's peak memory that earlier tests had left."""
    code: list[Amount] = []
    """By launch, the part of a CPU rank's peak memory that is libraries' code, beyond `idle`."""
    stalls: Stalls | None = None
    by_rank: list[Amount] = []
    costly_by_rank: list[Amount] = []
    """By rank, a counter without its `free` parts. One figure if all ranks have the same."""
    free: list[str] = []
    """The parts of a counter that cost nothing, such as views among the operators."""
    backward: Amount | None = None
    """For `ops`: how many operators run in a backward pass."""
    passes: int = 2
    """For a counter without `by_pass`: how many passes had its value."""
    by_pass: list[Amount] = []
    """Each pass's value without `free` parts, if the counter varies, as with ragged batches."""
    period: int | None = None
    """The number of passes after which `by_pass` repeats, if it does."""
    sites: list[Site] = []
    parts: dict[str, Amount] = {}
    """The value broken down, such as a counter by operator or kind of collective."""
    shardings: Plan = {}
    """The sharding plan."""
    retired: dict[str, JsonValue] = {}
    """Figures that an earlier release stored, and that nothing reads any more."""

    @classmethod
    def of_plan(cls, plan: Plan) -> "Reading":
        return cls(value=len(plan), unit="tables", shardings=plan)


def metric_of(name: str, reading: Figure | None = None) -> Metric:
    """Return a metric's definition: by name, or from `reading` if the test recorded it."""
    if reading and (how := reading.recorded):
        return recorded_metric(name, reading.unit, how.better, exact=how.exact)
    return phase_metric(name) if name.startswith(PHASE) else METRICS[name]


def metrics_of(readings: Mapping[str, Reading]) -> dict[str, Metric]:
    return {name: metric_of(name, reading) for name, reading in readings.items()}


class Criteria(Stored):
    """The settings by which a test is judged, as the project's own files give them."""

    tolerance: dict[str, Amount] = {}
    gate: tuple[str, ...] | None = None
    limits: dict[str, Amount] = {}


class Batches(Stored):
    """What one step trains on."""

    count: int
    """The number of forward passes that were each followed by a backward pass."""
    rows: Amount
    """The first dimension of their inputs, added up."""


class Conditions(Stored):
    """The settings, workload and software with which a benchmark was measured."""

    settings: dict[str, JsonValue] = {}
    samples: int | None = None
    workload: dict[str, JsonValue] = {}
    method: int
    threads: int | None = None
    """torch's intra-op threads while the step ran, whoever set them."""
    versions: dict[str, str] = {}
    commit: str | None = None
    criteria: Criteria | None = None
    batches: Batches | None = None
    retired: dict[str, JsonValue] = {}
    """Figures that an earlier release stored, and that nothing reads any more."""

    @field_validator("settings")
    @classmethod
    def _digest_arguments(cls, settings: dict[str, JsonValue]) -> dict[str, Any]:
        return settings | {
            name: redaction.digested_arguments(list(map(str, words)))
            for name in redaction.ARGUMENT_SETTINGS
            if isinstance(words := settings.get(name), list)
        }

    @field_validator("workload")
    @classmethod
    def _mask_credentials(cls, workload: dict[str, JsonValue]) -> Any:
        return redaction.masked_data(workload)

    def conditions(self) -> dict[str, Any]:
        """Return the fields of `Conditions` alone, without those of a subclass."""
        return {name: getattr(self, name) for name in Conditions.model_fields}


class Entry(Conditions):
    """A benchmark's readings on one platform."""

    metrics: dict[str, Reading]
    not_taken: list[str] = []
    """Metrics that the latest update did not take. Old readings are kept in case they return."""
    profile: Profile | None = None

    @field_validator("metrics")
    @classmethod
    def _are_known(cls, metrics: dict[str, Reading]) -> dict[str, Reading]:
        try:
            metrics_of(metrics)
        except KeyError as error:
            raise ValueError(f"there is no metric {error}") from None
        return metrics

    def of_kind(self, kind: Kind) -> "Entry":
        """Return a copy with only the metrics for that kind of baseline file, and no profile."""
        metrics = {
            name: self.metrics[name]
            for name, metric in metrics_of(self.metrics).items()
            if metric.kind == kind
        }
        return self.model_copy(update={"metrics": metrics, "profile": None})


class BaselineFile(Stored):
    """The baselines of one kind, on one platform, by test id."""

    format: int
    kind: Literal["counters", "timings"]
    platform: Platform
    benchmarks: dict[str, Entry]


@dataclass(frozen=True)
class Baseline:
    """An entry, and the platform that it was recorded on."""

    entry: Entry
    platform: Platform
