"""Private parts of `torch.distributed`: its registry of process groups, and shard placements."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The stores are public, but type checkers find them only here.
from torch._C._distributed_c10d import FileStore as FileStore
from torch._C._distributed_c10d import Store as Store
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed.distributed_c10d import _world
from torch.distributed.remote_device import _remote_device


def standalone_gloo_group(store: Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Create a gloo group that needs no default group, and that torch does not register."""
    return torch._C._distributed_c10d.ProcessGroupGloo(store, rank, size, timeout)


def groups_made() -> int:
    """How many process groups have been made, including those that this rank is not in."""
    return _world.group_count


def live_groups() -> dict[dist.ProcessGroup, str]:
    """The process groups that this rank is in and has not destroyed, with their names."""
    return dict(_world.pg_names)


def members_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    """The global ranks in a group, or none if torch has no record of them."""
    return tuple(_world.pg_group_ranks.get(group, ()))


def group_named(name: Any) -> dist.ProcessGroup:
    """The group that a functional collective's `group_name` argument refers to."""
    return _resolve_process_group(name)


def collectives_issued(group: dist.ProcessGroup) -> int | None:
    """Return how many collectives this rank has issued in a group, if its backend counts them."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def wait_for_nccl_watchdogs() -> None:
    """Wait until NCCL has dropped its records of the collectives that have ended."""
    names = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
    if any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names):
        return  # There is no watchdog then, so the wait might never end.
    for group in live_groups():
        if "nccl" in dist.get_backend_config(group):
            group._wait_for_pending_works()


def shard_placement(rank: int, device: torch.device) -> Any:
    """A value for the `placement` of a shard in a sharding plan."""
    return _remote_device(f"rank:{rank}/{device}")
