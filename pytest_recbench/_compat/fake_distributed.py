"""Private parts of `torch.distributed` that let one process act as a rank without peers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import (  # type: ignore[attr-defined]
    FakeProcessGroup,
    HashStore,
    _create_work_from_future,
)
from torch.distributed import distributed_c10d
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata


def init_fake_process_group(backend: str, rank: int, size: int) -> dist.ProcessGroup:
    """Register a backend that never communicates, and make the default group with it."""

    def create(common: Any, options: Any) -> Any:
        return FakeProcessGroup._create_internal(common.group_rank, common.group_size)

    dist.Backend.register_backend(backend, create, extended_api=True, devices=["cpu"])
    dist.init_process_group(backend, store=HashStore(), rank=rank, world_size=size)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def force_backend_of_new_groups(backend: str) -> None:
    """Patch `new_group` to use this backend, whichever one its caller names."""
    new_group = distributed_c10d._new_group_with_tag

    @functools.wraps(new_group)
    def on_backend(ranks: Any, timeout: Any = None, *args: Any, **kwargs: Any) -> Any:
        return new_group(ranks, timeout, backend, None, *args[2:], **kwargs)

    distributed_c10d._new_group_with_tag = on_backend  # type: ignore[assignment]


def place_sharded_tensors_on(other_rank: int) -> None:
    """Patch `ShardedTensor` so that building one from local shards does not communicate.

    The result has no local shards. Its metadata puts the whole tensor on `other_rank`.
    """

    def without_shards(_: Any, *size: Any, **__: Any) -> ShardedTensor:
        shape = torch.Size(size[0] if isinstance(size[0], Sequence) else size)
        whole = ShardMetadata([0] * len(shape), list(shape), f"rank:{other_rank}/cpu")
        metadata = ShardedTensorMetadata([whole], shape)
        return ShardedTensor._init_from_local_shards_and_global_metadata([], metadata)

    ShardedTensor._init_from_local_shards = without_shards  # type: ignore[assignment,method-assign]


def completed_work(result: list[torch.Tensor]) -> dist.Work:
    """A `Work` that is already done, and whose future holds `result`."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    work: dist.Work = _create_work_from_future(future)
    return work
