"""Every setting, with its type and its default.

Which settings a test has read: only those join its benchmark's identity.
"""

import reprlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
)

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.records.platform import CPU, DEVICE_TYPES, DeviceKind
from pytest_recbench.redaction import ARGUMENT_SETTINGS
from pytest_recbench.settings import choices, communication
from pytest_recbench.settings.choices import model_name
from pytest_recbench.settings.groups import (
    DenseOptimizer,
    Name,
    Pipeline,
    Planner,
    SparseOptimizer,
    Table,
    Zch,
)
from pytest_recbench.settings.values import (
    Arguments,
    Budget,
    CommandLine,
    Count,
    Gate,
    Limits,
    Paths,
    Period,
    Positive,
    Share,
    Sizes,
    Tolerance,
    Variables,
    Versus,
    Whole,
    as_list,
    choice,
)

MAX_TABLES = 10_000
_NOT_KEYS = ("", "[key]", "bool")
"""Where pydantic's path to an error names a member of a union."""
_FEWEST_SCALED_ROWS = 128
_FEWEST_SCALED_SAMPLES = 2
_Tables = Annotated[
    Annotated[Count, Field(le=MAX_TABLES), Tag("")]
    | Annotated[dict[Name, Table], Field(min_length=1, max_length=MAX_TABLES), Tag(" ")],
    Discriminator(lambda value: " " if isinstance(value, Mapping) else ""),
]


class Settings(BaseModel):
    """One test's effective settings. The order of the fields is the order within test ids."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    config: Path | None = None

    command: CommandLine | None = None
    script: Path | None = None
    args: Arguments | None = None
    cwd: Path | None = None
    env: Variables | None = None
    writes: Paths = ()
    step_on: str | None = None
    samples: Count | None = None
    cycle: Period = 1

    collective: communication.CollectiveChoice = communication.CollectiveChoice()
    size: communication.Bytes = 2**20
    groups: communication.Groups = communication.Groups()
    overlap: communication.Overlap = communication.Overlap()
    queue_depth: Annotated[Count, Field(le=1024)] = 1
    trace: Path | None = None
    gaps: bool = False

    model: Annotated[str, BeforeValidator(model_name)] = "dlrm"
    sharding: choices.Sharding = "auto"
    kernel: choices.Kernel = "auto"
    dtype: choices.ElementType = "fp32"
    tables: _Tables = 8
    rows: Count = 10_000
    embedding_dim: Count = 64
    batch_size: Count = 256
    pooling_factor: Count = 8

    weighted_tables: Annotated[Whole, Field(le=MAX_TABLES)] = 0
    pooling: choices.Pooling = "sum"
    dense_features: Count = 13
    dense_layers: Sizes | None = None
    over_layers: Sizes | None = None
    cross_layers: Annotated[Count, Field(le=1000)] = 3
    cross_rank: Count | None = None
    regroup: bool = True
    attention_layers: Annotated[Count, Field(le=1000)] = 2
    attention_heads: Count = 2
    zch: Zch = Zch()
    quantize: choices.Quantization = "int8"
    export: bool | Literal["meta"] = False

    distribution: choices.Distribution = "uniform"
    zipf_exponent: Positive = 1.05
    bag_lengths: choices.BagLengths = "fixed"
    variable_batch: bool = False
    data: Path | None = None

    planner: Planner = Planner()
    comm_dtype: choices.CommType = "fp32"
    replicas: Count = 1
    sync_interval: Period = 1
    dense_sharding: choices.DenseSharding = "ddp"

    pipeline: Pipeline = Pipeline()
    optimizer: SparseOptimizer = SparseOptimizer()
    dense_optimizer: DenseOptimizer = DenseOptimizer()
    accumulate: Period = 1
    compile: choices.Compiler = "none"
    metrics: Annotated[tuple[choices.RecMetric, ...], BeforeValidator(as_list)] = ()
    metrics_interval: Period = 4
    metrics_window: Count | None = None

    cuda_graph: bool = False

    scale: Share = 1.0
    world_size: Count = 2
    device: Annotated[DeviceKind, choice("device", DeviceKind)] = CPU.name
    timeout: Positive = 300.0

    tolerance: Tolerance = {}
    gate: Gate = None
    limits: Limits = {}
    budget: Budget = 20.0
    versus: Versus = None


NOT_WORKLOAD = frozenset(
    {"config", "scale", "world_size", "device", "timeout", "tolerance", "gate", "budget"}
    | {"limits", "script", "cwd", "writes", "step_on", "samples", "cycle", "versus"}
)
"""No part of a benchmark's identity: they say where to run or how to judge, or set others."""
LIST_VALUED = frozenset({"command", "args", "gate", "metrics", "dense_layers", "over_layers"})
"""For these a list is one value, and a list of lists is a sweep."""


def complete(values: Mapping[str, Any], device: DeviceKind) -> Settings:
    """The validated `values`, over the device's defaults, with `scale` applied."""
    defaults = DEVICE_TYPES[device].default_settings
    settings = Settings().model_copy(update={**defaults, **values, "device": device})
    return settings if settings.scale == 1 else _scaled(settings)


def _scaled(settings: Settings) -> Settings:
    def shrink(count: int, least: int = _FEWEST_SCALED_ROWS) -> int:
        return max(min(count, least), round(count * settings.scale))

    tables = settings.tables
    if isinstance(tables, dict):
        tables = {
            name: table.model_copy(update={"rows": table.rows and shrink(table.rows)})
            for name, table in tables.items()
        }
    batch_size = shrink(settings.batch_size, _FEWEST_SCALED_SAMPLES)
    return settings.model_copy(
        update={"tables": tables, "rows": shrink(settings.rows), "batch_size": batch_size}
    )


def validate(name: str, value: Any, source: str, kind: TypeAdapter[Any] | None = None) -> Any:
    """One value in its canonical form. `source` tells the user where it was written."""
    if name not in Settings.model_fields:
        raise RecbenchError(f"{source}: {unknown_name('setting', name, Settings.model_fields)}")
    try:
        return (kind or adapter(name)).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        keys = [str(key) for key in problem["loc"] if str(key).strip() not in _NOT_KEYS]
        # Arguments that cannot be read cannot be searched for credentials.
        given = reprlib.repr(problem["input"] if keys else value)
        shown = "" if name in ARGUMENT_SETTINGS else f"={given}"
        raise RecbenchError(f"{source}: {'.'.join([name, *keys])}{shown}: {reason}") from None


@cache
def adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(Settings.model_fields[name].rebuild_annotation())


class SettingsUsage:
    """One test's settings, and a record of which of them it has read.

    Workloads and the test read through `view`. When the test calls `recbench(...)`, `used` gives
    the settings read so far, and those become part of the benchmark's identity.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        """Reading from this leaves no mark."""
        self._read: set[str] = set()
        self.digests: dict[str, str] = {}
        self.view = cast(Settings, _View(settings, self._read))

    def used(self) -> dict[str, Any]:
        read = self._read - NOT_WORKLOAD
        values = self.settings.model_dump(mode="json", include=read, exclude_none=True)
        # A file is known by what was read from it, wherever it lies.
        return {name: self.digests.get(name, value) for name, value in values.items()}


class _View:
    """Passes for `Settings`, and notes the name of each setting that is read."""

    __slots__ = ("_read", "_settings")

    def __init__(self, settings: Settings, read: set[str]) -> None:
        self._settings = settings
        self._read = read

    def __getattr__(self, name: str) -> Any:
        if name not in Settings.model_fields:
            raise AttributeError(f"there is no setting {name!r}")
        self._read.add(name)
        return getattr(self._settings, name)

    def __repr__(self) -> str:
        return repr(self._settings)
