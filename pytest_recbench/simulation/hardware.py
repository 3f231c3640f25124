"""Hardware files: the limits of a device and of the links between devices."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.records.files import check_format, write_text
from pytest_recbench.records.platform import CUDA, DeviceKind
from pytest_recbench.records.traces import Op
from pytest_recbench.settings.communication import Bytes
from pytest_recbench.settings.documents import read_document
from pytest_recbench.settings.groups import Group, Name
from pytest_recbench.settings.values import Amount, Count, Positive, choice, parse_bytes

HARDWARE_FORMAT = 1
COST_MODEL = 2
"""Increment this when a change to capturing or costing invalidates stored predictions."""
PRESETS = Path(__file__).with_name("presets")

Math = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8"]
FACTORS = (
    *("host", "kernel", "matmul", "memory", "cache", "lookup", "lookup_backward"),
    *(
        f"{kind}.{link}.{part}"
        for kind in get_args(Op)
        if kind != "wait"
        for link in ("within_host", "between_hosts")
        for part in ("latency", "transfer")
    ),
)
"""The names of the multipliers that calibration fits, one for each part of a node's cost."""
_TIME_UNITS = {"ns": 1e9, "us": 1e6, "µs": 1e6, "μs": 1e6, "ms": 1e3, "s": 1}


def _seconds(value: Any) -> Any:
    found = re.fullmatch(r"\s*([\d_.e+-]+)\s*([nuµμm]?s)?\s*", str(value), re.IGNORECASE)
    if not found:
        raise ValueError('write seconds, such as 2.7e-6 or "2.7us"')
    return float(found[1]) / _TIME_UNITS[(found[2] or "s").lower()]


def _rate(value: Any) -> Any:
    if re.search(r"[kKMGT]i?b(/s|ps)", str(value)):
        raise ValueError('that reads as bits; write bytes per second, such as "50GB/s"')
    return parse_bytes(str(value).strip().removesuffix("/s"))


def _factor(name: str) -> str:
    if name not in FACTORS:
        raise ValueError(unknown_name("factor", name, FACTORS))
    return name


def _has_fp32(rates: dict[Math, float]) -> dict[Math, float]:
    if "fp32" not in rates:
        raise ValueError("give fp32, which also serves the types that are not listed")
    return rates


Seconds = Annotated[Amount, BeforeValidator(_seconds)]
Rate = Annotated[Positive, BeforeValidator(_rate)]
BytesOrZero = Annotated[int, Field(ge=0), BeforeValidator(parse_bytes)]


class Link(Group):
    """A connection between devices, within a host or between hosts."""

    bandwidth: Rate
    """Bytes per second for one device, in one direction."""
    latency: Seconds
    """Seconds for each hop."""


class Hardware(Group):
    """The figures of one device and its links, read from a preset or a YAML file."""

    name: Name
    device: Annotated[DeviceKind, choice("device", DeviceKind)] = CUDA.name
    memory: Bytes
    reserved_memory: BytesOrZero = 0
    scratch: Amount = 0.0
    """Bytes that the peak holds beyond the tensors, for each byte of temporary tensors."""
    collective_scratch: Amount = 0.0
    """Bytes that the backend holds for each byte of the largest all-gather or reduce-scatter."""
    memory_bandwidth: Rate
    cache: BytesOrZero = 0
    """So many of the bytes that a kernel moves have the factor `cache` in place of `memory`."""
    flops: Annotated[
        dict[Annotated[Math, choice("type", Math)], Positive], AfterValidator(_has_fp32)
    ]
    operator_overhead: Seconds
    kernel_latency: Seconds = 0.0
    matmul_latency: Seconds | None = None
    """Replaces `kernel_latency` for a matrix product."""
    devices_per_host: Count
    host_memory: Bytes
    host_bandwidth: Rate
    collective_latency: Seconds
    low_latency_bandwidth: Rate | None = None
    """The bandwidth limit of NCCL's LL protocol. If None, one protocol serves all sizes."""
    within_host: Link
    between_hosts: Link
    factors: dict[Annotated[str, AfterValidator(_factor)], Positive] = Field(default={})
    operators: dict[str, Seconds] = Field(default={})
    """Measured seconds by `Node.signature`, which replace the estimate for those nodes."""
    calibrated: bool = False
    sources: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _has_room(self) -> "Hardware":
        if self.reserved_memory >= self.memory:
            raise ValueError("reserved_memory leaves nothing of memory")
        return self

    def digest(self) -> str:
        """Return a hash of every figure that affects a prediction."""
        figures = {k: v for k, v in self.model_dump().items() if k not in _DESCRIPTIVE_FIELDS}
        return hashlib.sha256(yaml.safe_dump([COST_MODEL, figures]).encode()).hexdigest()[:12]

    def hosts_for(self, devices: int) -> int:
        if devices > self.devices_per_host and devices % self.devices_per_host:
            raise RecbenchError(
                f"{self.name} has {self.devices_per_host} devices in a host, and {devices} is no "
                "multiple of that. Change the count, or devices_per_host in a hardware file."
            )
        return max(1, devices // self.devices_per_host)


_DESCRIPTIVE_FIELDS = ("name", "sources", "calibrated")


def find_hardware(name: str, start: Path) -> Hardware:
    """Read the preset called `name`, or else the file at that path, relative to `start`."""
    presets = {path.stem: path for path in PRESETS.glob("*.yaml")}
    path = presets.get(name.strip().lower(), start / Path(name).expanduser())
    if not path.exists() and not path.suffix:
        raise RecbenchError(f"no such file, and {unknown_name('preset', name, presets)}")
    return read_hardware(path)


def read_hardware(path: Path) -> Hardware:
    document = read_document(path)
    if not isinstance(document, dict) or "format" not in document:
        raise RecbenchError(f"{path} is no hardware file: those begin with `format: 1`")
    version = str(document.pop("format"))
    check_format(path, {"format": int(version) if version.isdecimal() else None}, HARDWARE_FORMAT)
    try:
        return Hardware.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        keys = ".".join(str(key) for key in problem["loc"] if key != "[key]")
        reason = problem["msg"].removeprefix("Value error, ")
        raise RecbenchError(": ".join(filter(None, [str(path), keys, reason]))) from None


def write_hardware(path: Path, hardware: Hardware) -> None:
    document = {"format": HARDWARE_FORMAT, **hardware.model_dump(mode="json", exclude_none=True)}
    write_text(path, yaml.safe_dump(document, sort_keys=False, width=100))
