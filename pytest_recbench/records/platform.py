"""Describe the kinds of device, and the platform that a benchmark ran on, without torch.

A `Platform` holds what makes two machines comparable. It leaves out host names and clock speeds on
purpose.

All that differs between kinds of device is in `DeviceType` or, if it needs torch, in the device's
class in `rank.devices`. Other code asks those two, and names a kind only where the user chooses
one.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict

from pytest_recbench.records.metrics import Metric
from pytest_recbench.units import plural


@dataclass(frozen=True, kw_only=True)
class EmbeddingSupport:
    """What TorchRec and FBGEMM can do on a kind of device. The defaults mean full support."""

    fused_optimizers: tuple[str, ...] | None = None
    """The sparse optimizers that its kernels have, or None if they have them all."""
    lacking_comm_dtypes: tuple[str, ...] = ()
    dense_sequence_kernel: bool = True
    """Whether an `EmbeddingCollection` can use the `dense` kernel."""
    full_variable_batch: bool = True
    """Whether variable batches work with any sharding, and with several kernels on one rank."""
    trains_hashed_zch: bool = True
    """Whether `fbgemm::zero_collision_hash` can insert ids, and not only find them."""
    resets_rowwise_state: bool = True
    """Whether `fbgemm::reset_weight_momentum` exists, for the rows that lose their ids."""
    weights_buffer: str = "weights_dev"
    """The buffer in which FBGEMM's quantized kernel keeps its tables."""


DeviceKind = Literal["cpu", "cuda"]


@dataclass(frozen=True, kw_only=True)
class DeviceType:
    """One kind of device: how it is named, started and sized."""

    name: DeviceKind
    noun: str
    """What messages call one such device."""
    backend: str
    """The backend of the default process group."""
    count_option: str
    """The command-line option that sets how many to use."""
    accelerator: bool
    """Whether it has memory of its own, and runs asynchronously to the host."""
    forks_with_torchrec: bool
    """Whether a process that has imported TorchRec may fork ranks. Importing torch is safe."""
    environment: Mapping[str, str]
    """Variables that its ranks must start with."""
    default_settings: Mapping[str, int]
    """Overrides of the default settings, so that the built-in workloads keep the device busy."""
    matrix_side: int
    """The default size of the square matrices that are multiplied beside a collective."""
    embeddings: EmbeddingSupport


CPU = DeviceType(
    name="cpu",
    noun="CPU rank",
    backend="gloo",
    count_option="--recbench-cpus",
    accelerator=False,
    forks_with_torchrec=True,
    environment={"CUDA_VISIBLE_DEVICES": ""},
    default_settings={},
    matrix_side=512,
    embeddings=EmbeddingSupport(
        fused_optimizers=("sgd", "adagrad", "rowwise_adagrad"),
        lacking_comm_dtypes=("bf16", "fp8", "mx4"),
        dense_sequence_kernel=False,  # it corrupts the heap
        full_variable_batch=False,
        trains_hashed_zch=False,
        resets_rowwise_state=False,
        weights_buffer="weights_host",
    ),
)
CUDA = DeviceType(
    name="cuda",
    noun="GPU",
    backend="NCCL",
    count_option="--recbench-gpus",
    accelerator=True,
    # Importing the CUDA build of FBGEMM can initialise CUDA, after which no fork may use it.
    forks_with_torchrec=False,
    # Kineto loses events if CUPTI is torn down between sessions.
    environment={"TEARDOWN_CUPTI": "0"},
    default_settings={
        "tables": 26,
        "rows": 200_000,
        "embedding_dim": 128,
        "batch_size": 8192,
        "pooling_factor": 20,
    },
    matrix_side=4096,
    embeddings=EmbeddingSupport(),
)
DEVICE_TYPES: Mapping[str, DeviceType] = {device.name: device for device in (CPU, CUDA)}
WITH_EVERY_SHARDING = CUDA
"""The device type for which TorchRec's sharders list all their sharding types."""


class Platform(BaseModel):
    """The devices and machine that a benchmark ran on, or that it was predicted for."""

    model_config = ConfigDict(frozen=True)

    device: DeviceKind
    world_size: int
    hosts: int = 1
    gpu: str | None = None
    cpu: str | None = None
    cores: int | None = None
    threads: int | None = None
    """torch's intra-op threads on each rank, before the code under test can change them."""
    simulated: str | None = None
    """The name of the hardware, if the figures are predictions."""

    @property
    def device_type(self) -> DeviceType:
        return DEVICE_TYPES[self.device]

    def repeats(self, metric: Metric) -> bool:
        """Return whether the metric is the same in every run here, as all predictions are."""
        return metric.exact or self.simulated is not None

    def for_counters(self) -> "Platform":
        """Return a copy without the fields that only affect the machine's speed."""
        return self.model_copy(update={"cpu": None, "cores": None, "threads": None})

    def differences(self, current: "Platform") -> list[str]:
        return [
            f"{field} {value!r} → {getattr(current, field)!r}"
            for field, value in self
            if value != getattr(current, field)
        ]

    @property
    def slug(self) -> str:
        """The platform as a file name, such as `cpu-x2`."""
        parts = [
            self.simulated and f"simulated {self.simulated}",
            self.device,
            f"x{self.world_size}",
            f"{self.hosts}hosts" if self.hosts > 1 else None,
            self.gpu,
            self.cpu and re.sub(r"\((R|TM)\)", "", self.cpu),
            self.cores and f"{self.cores}cores",
            f"{self.threads}threads" if self.threads and self.threads > 1 else None,
        ]
        return re.sub(r"[^a-z0-9]+", "-", " ".join(map(str, filter(None, parts))).lower()).strip(
            "-"
        )

    def __str__(self) -> str:
        if self.simulated:
            text = f"{self.world_size} × simulated {self.simulated}"
        elif self.gpu:
            text = f"{self.world_size} × {self.gpu}"
        else:
            text = plural(self.world_size, self.device_type.noun)
        if self.hosts > 1:
            text += f" on {self.hosts} hosts"
        if not self.cpu:
            return text
        threads = f", {self.threads} threads each" if (self.threads or 1) > 1 else ""
        return f"{text} ({self.cpu}, {plural(self.cores or 0, 'core')}{threads})"


def joint_platform(ranks: Sequence[Platform]) -> Platform:
    """Combine the ranks' platforms. If hosts differ, name all models and take the fewest cores."""

    def names(field: str) -> str | None:
        return " + ".join(sorted({getattr(rank, field) or "" for rank in ranks})) or None

    def least(field: str) -> int | None:
        return min(filter(None, (getattr(rank, field) for rank in ranks)), default=None)

    joint = {"gpu": names("gpu"), "cpu": names("cpu"), "cores": least("cores")}
    return ranks[0].model_copy(update={**joint, "threads": least("threads")})
