"""The allocator's statistics. A storage is on the GPU if it carries a `Block`."""

import itertools
from collections import Counter

import torch

from .clock import clock
from .driver import MEMORY
from .streams import current_stream, runtime

_GRAIN = 512
_WORKSPACE = 32 * 2**20
_UNUSED_STATISTICS = [
    *("allocation", "segment", "active", "inactive_split"),
    *("reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
]
graphs = set()
"""The ids of the captures whose graphs have not been reset."""


class Allocator:
    """Freed blocks stay reserved, for requests of the same size. At its limit it frees those."""

    def __init__(self):
        self.allocated = self.peak = self.retries = 0
        self.workspaces = {}
        self.addresses = itertools.count(1)
        self.pools = {}
        """For each graph's capture, the bytes that it has allocated, and the most that it had."""
        self._cached, self._reserved, self._limit = Counter(), 0, MEMORY

    def change(self, address, size, capture):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        if capture:
            used, most = self.pools.get(capture.id, (0, 0))
            self.pools[capture.id] = (used + size, max(most, used + size))
        elif size < 0 or self._cached[size]:
            self._cached[abs(size)] += 1 if size < 0 else -1
        else:
            if self._reserved + size > self._limit:
                self.retries += 1
                self.empty_cache()
            self._reserved += size
        if clock.recording and size:
            clock.recording.note_memory(address, size, self.allocated)

    def empty_cache(self):
        self._reserved -= sum(size * count for size, count in self._cached.items())
        self._cached.clear()
        self.pools = {id_: pool for id_, pool in self.pools.items() if pool[0] or id_ in graphs}

    def set_fraction(self, fraction, device):
        self._limit = fraction * MEMORY

    def reset_peak(self, device):
        self.peak = self.allocated

    def statistics(self, device):
        """As `torch._C._cuda_memoryStats` lays them out. The unused ones make up its real size."""
        unused = dict.fromkeys(["current", "peak", "allocated", "freed"], 0)
        by_pool = dict.fromkeys(["all", "small_pool", "large_pool"], unused)
        allocated = unused | {"current": self.allocated, "peak": self.peak}
        return dict.fromkeys(_UNUSED_STATISTICS, by_pool) | {
            "allocated_bytes": by_pool | {"all": allocated},
            "num_alloc_retries": self.retries,
        }

    def snapshot(self, pool=None):
        pools = {(0, 0): (self._reserved, self._reserved)}
        pools |= {(id_, 0): pool for id_, pool in self.pools.items()}
        return {
            "segments": [
                {"segment_pool_id": id_, "allocated_size": used, "total_size": most}
                for id_, (used, most) in pools.items()
            ]
        }

    def need_workspace(self):
        """cuBLAS has one for each stream and thread, and the backward pass has its own thread."""
        user = (current_stream().stream_id, torch._C._current_graph_task_id() >= 0)
        if user not in self.workspaces:
            self.workspaces[user] = Block(_WORKSPACE)


allocator = Allocator()


class Block:
    """Memory that counts as allocated for as long as this object lives."""

    def __init__(self, size):
        self.size = rounded(size)
        self.address = next(allocator.addresses)
        self.capture = runtime.capture
        """The graph whose private pool it comes from, if any."""
        self._change = allocator.change
        self._change(self.address, self.size, self.capture)

    def __del__(self):
        self._change(self.address, -self.size, self.capture)


def rounded(size):
    return -(-size // _GRAIN) * _GRAIN


def storage_of(tensor):
    """None for a tensor that has no memory of its own, such as a wrapper around others."""
    if tensor._python_dispatch or not torch._C._has_storage(tensor):
        return None
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def block_of(tensor):
    return getattr(storage_of(tensor), "block", None)


def place_on_device(tensor):
    """torch keeps a storage's Python object, and so its attributes, while any tensor uses it."""
    storage = storage_of(tensor)
    if storage is not None and storage.device.type == "cpu":
        block = getattr(storage, "block", None)
        if block is None or block.size != rounded(storage.nbytes()):
            storage.block = Block(storage.nbytes())
    return tensor


def pin(tensor):
    storage_of(tensor).pinned = True
    return tensor


def is_pinned(tensor, device=None):
    return hasattr(storage_of(tensor), "pinned")
