"""Every setting, with its type and its default, and the record of which ones a test has read."""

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
    """A config file whose settings apply too."""

    command: CommandLine | None = None
    """What you type to train, as one line for bash or as a list of words."""
    script: Path | None = None
    """A training script, or `-m` and a module."""
    args: Arguments | None = None
    """The script's arguments, as a list or as one line."""
    cwd: Path | None = None
    """The working directory of a command or script; by default pytest's."""
    env: Variables | None = None
    """Its environment variables. Null unsets one."""
    writes: Paths = ()
    """The paths at which its writes reach the disk."""
    step_on: str | None = None
    """The name of the function that ends its steps."""
    samples: Count | None = None
    """Samples per rank and step, for throughput."""
    cycle: Period = 1
    """The period of the work in steps, at most 10,000."""

    collective: communication.CollectiveChoice = communication.CollectiveChoice()
    """The collective to time."""
    size: communication.Bytes = 2**20
    """Its bytes, as `4MiB`. `{min, max, factor}` or `{min, max, step}` is a sweep."""
    groups: communication.Groups = communication.Groups()
    """How ranks are divided into groups that run it at once."""
    overlap: communication.Overlap = communication.Overlap()
    """What runs beside it."""
    queue_depth: Annotated[Count, Field(le=1024)] = 1
    """Collectives issued before waiting, up to 1,024."""
    trace: Path | None = None
    """The recording that `replay` reads."""
    gaps: bool = False
    """Whether `replay` pauses where the model computed."""

    model: Annotated[str, BeforeValidator(model_name)] = "dlrm"
    """A registered model, or a built-in one."""
    sharding: choices.Sharding = "auto"
    """How tables are sharded."""
    kernel: choices.Kernel = "auto"
    """FBGEMM's kernel for the tables."""
    dtype: choices.ElementType = "fp32"
    """The type of the tables (`fp32` or `fp16`), or of a collective."""
    tables: _Tables = 8
    """The number of tables, or a mapping from name to table."""
    rows: Count = 10_000
    """Rows in each table."""
    embedding_dim: Count = 64
    """Columns in each table, a multiple of 4."""
    batch_size: Count = 256
    """Samples per rank."""
    pooling_factor: Count = 8
    """Ids in each bag."""

    weighted_tables: Annotated[Whole, Field(le=MAX_TABLES)] = 0
    """The number of further tables whose ids have weights."""
    pooling: choices.Pooling = "sum"
    """How a bag is pooled."""
    dense_features: Count = 13
    """The number of dense features."""
    dense_layers: Sizes | None = None
    """The sizes of the dense layers."""
    over_layers: Sizes | None = None
    """The sizes of the over arch's layers."""
    cross_layers: Annotated[Count, Field(le=1000)] = 3
    """The cross layers of `dlrm_dcn`."""
    cross_rank: Count | None = None
    """Their rank; by default 4 × `embedding_dim`."""
    regroup: bool = True
    """Whether `sparsenn` regroups its pooled embeddings."""
    attention_layers: Annotated[Count, Field(le=1000)] = 2
    """The layers of `sequential`."""
    attention_heads: Count = 2
    """Its attention heads."""
    zch: Zch = Zch()
    """Managed collisions."""
    quantize: choices.Quantization = "int8"
    """The type of `infer_step`'s tables."""
    export: bool | Literal["meta"] = False
    """Whether `infer_step` goes through `torch.export`; `meta` exports without weights."""

    distribution: choices.Distribution = "uniform"
    """How ids are drawn."""
    zipf_exponent: Positive = 1.05
    """The exponent for `zipf`."""
    bag_lengths: choices.BagLengths = "fixed"
    """Whether bags vary in length."""
    variable_batch: bool = False
    """Whether features have batch sizes of their own."""
    data: Path | None = None
    """A click log in Criteo's format."""

    planner: Planner = Planner()
    """The proposer of TorchRec's planner."""
    comm_dtype: choices.CommType = "fp32"
    """The type of embeddings and their gradients between ranks."""
    replicas: Count = 1
    """Copies of the tables, for 2D parallel. It must divide `world_size`."""
    sync_interval: Period = 1
    """Steps between averaging those copies."""
    dense_sharding: choices.DenseSharding = "ddp"
    """How the dense layers are distributed."""

    pipeline: Pipeline = Pipeline()
    """TorchRec's train pipeline."""
    optimizer: SparseOptimizer = SparseOptimizer()
    """The optimizer of the tables."""
    dense_optimizer: DenseOptimizer = DenseOptimizer()
    """The optimizer of the rest."""
    accumulate: Period = 1
    """Batches for each dense update."""
    compile: choices.Compiler = "none"
    """The compiler of the dense layers."""
    metrics: Annotated[tuple[choices.RecMetric, ...], BeforeValidator(as_list)] = ()
    """TorchRec's metrics to compute in the loop."""
    metrics_interval: Period = 4
    """Steps between computing them."""
    metrics_window: Count | None = None
    """Samples in their window; by default one interval's."""

    cuda_graph: bool = False
    """Whether the step is timed as a CUDA graph."""

    scale: Share = 1.0
    """A factor of at most 1 on rows and batch size."""
    world_size: Count = 2
    """The number of ranks; by default the run's devices."""
    device: Annotated[DeviceKind, choice("device", DeviceKind)] = CPU.name
    """The test's own device. One that needs a GPU is deselected on CPU."""
    timeout: Positive = 300.0
    """Seconds without progress after which the test fails."""

    tolerance: Tolerance = {}
    """The slowdown to allow, as `5%`, or a mapping by metric."""
    gate: Gate = None
    """The metrics that may fail the test, in place of the default ones."""
    limits: Limits = {}
    """Absolute limits by metric, as `{step_time: 50ms}`."""
    budget: Budget = 20.0
    """The seconds that timing the benchmark may take. It is no limit on the step."""
    versus: Versus = None
    """The swept setting or parameter by which to rank the test's variants, or `none`."""


NOT_WORKLOAD = frozenset(
    {"config", "scale", "world_size", "device", "timeout", "tolerance", "gate", "budget"}
    | {"limits", "script", "cwd", "writes", "step_on", "samples", "cycle", "versus"}
)
"""Settings that are no part of a benchmark's identity, such as where to run or how to judge."""
LIST_VALUED = frozenset({"command", "args", "gate", "metrics", "dense_layers", "over_layers"})
"""For these a list is one value, and a list of lists is a sweep."""


def complete(values: Mapping[str, Any], device: DeviceKind) -> Settings:
    """Return the device's defaults, overridden by the validated `values`, with `scale` applied."""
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
    """Return one value in its canonical form. An error names `source`, where it was written."""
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
        """The plain settings. What is read here is not recorded."""
        self._read: set[str] = set()
        self.digests: dict[str, str] = {}
        self.view = cast(Settings, _View(settings, self._read))

    def used(self) -> dict[str, Any]:
        read = self._read - NOT_WORKLOAD
        values = self.settings.model_dump(mode="json", include=read, exclude_none=True)
        # A file is known by what was read from it, wherever it lies.
        return {name: self.digests.get(name, value) for name, value in values.items()}


class _View:
    """Stands in for `Settings`, and records the name of each setting that is read."""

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
