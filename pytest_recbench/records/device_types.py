"""What sets each kind of device apart, as far as that can be said without torch.

The rest is its class in `rank.devices`. Other code asks these two. It names a kind only where the
user chooses one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class EmbeddingSupport:
    """What TorchRec and FBGEMM can do on a kind of device. The defaults say: everything."""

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
    """What messages call one of them."""
    backend: str
    """Of the default process group."""
    count_option: str
    """The option that asks for a number of them."""
    accelerator: bool
    """It has memory of its own, and goes on working after the host's call has returned."""
    forks_with_torchrec: bool
    """Whether a process that has imported TorchRec may still fork ranks. With torch, it may."""
    environment: Mapping[str, str]
    """Variables that its ranks must start with."""
    default_settings: Mapping[str, int]
    """In place of the usual defaults, so that the built-in workloads keep it busy."""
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
"""TorchRec's sharders list all their sharding types only when they are asked about this one."""
