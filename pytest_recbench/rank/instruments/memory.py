"""Finding memory leaks and the peak of live tensors, and the source lines behind them."""

import contextlib
import ctypes
import gc
import re
import sys
import weakref
from collections import Counter, deque
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

import torch

from pytest_recbench._compat import dispatch
from pytest_recbench.rank import host
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.call_sites import Place, Places
from pytest_recbench.records.counts import Site

_BYTES_PER_BLOCK = 64
"""The assumed size of a small object. Python reports only how many it holds."""
_NOISE_BYTES = 2048
"""Growth per step below this is ignored: allocators' caches and resized lists cause that much."""
_PROBE_BYTES = 2**20
_LIBC = ctypes.CDLL(None)
# Before glibc 2.33 there is only `mallinfo`, whose fields are 32 bits wide.
_HAS_MALLINFO2 = hasattr(_LIBC, "mallinfo2")
_FIELD = ctypes.c_size_t if _HAS_MALLINFO2 else ctypes.c_uint
_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_Origin = tuple[Place | None, str]
"""The line and the operator that made a tensor."""
EARLIER: _Origin = (None, "made before the step")


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{index}", _FIELD) for index in range(10)]


def _malloc_in_use() -> int:
    """Return the bytes that malloc has handed out: `hblkhd` (mmapped blocks) plus `uordblks`."""
    mallinfo = _LIBC.mallinfo2 if _HAS_MALLINFO2 else _LIBC.mallinfo
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return int(info.field4 + info.field7)


class MemoryLevel:
    """A snapshot of allocated memory, to measure growth from. It is more exact than the RSS."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._malloc = _malloc_in_use()
        self._others = self._outside_malloc()

    def _outside_malloc(self) -> int:
        return _BYTES_PER_BLOCK * sys.getallocatedblocks() + self._device.allocated_memory()

    def kept_per_step(self, steps: int) -> int:
        """Return the growth per step since the snapshot, in bytes, to two significant digits."""
        in_malloc = _malloc_in_use() - self._malloc
        if not _HAS_MALLINFO2:
            in_malloc = ctypes.c_int(in_malloc).value
        kept = (in_malloc + self._outside_malloc() - self._others) / steps
        return int(float(f"{kept:.2g}")) if kept >= _NOISE_BYTES else 0


def memory_of_children() -> dict[int, int]:
    """Return the bytes that each child process has written to and shares with no other.

    Pages that a forked worker has had to copy count. Batches in shared memory and mapped files
    do not.
    """
    sizes = {}
    for child in host.children():
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            kib = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
            sizes[child.pid] = 1024 * (kib.get("Private_Dirty", 0) - kib.get("Pss_Shmem", 0))
    return sizes


def why_leaks_cannot_be_seen(device: Device) -> str | None:
    """Allocate a probe tensor, and return a reason if `MemoryLevel` does not see it."""
    level = MemoryLevel(device)
    probe = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device.torch)
    if level.kept_per_step(1) < probe.nbytes / 2:
        return "tensors do not come from glibc's malloc here, as under jemalloc or mimalloc"
    return None


class LeakSuspects:
    """Collects the lines that could cause a leak. They are reported only if memory is retained.

    A line is a suspect if it extends an earlier step's autograd graph, adds to a container that
    only grows, or allocates tensors that stay alive.
    """

    def __init__(self) -> None:
        self._first_node = 0
        self._chained: set[int] = set()
        """The numbers of the autograd nodes that lead back to an earlier step's graph."""
        self._chaining: Counter[Place] = Counter()
        self._allocations: list[tuple[weakref.ref[torch.UntypedStorage], int, Place]] = []
        self._surviving: Counter[Place] = Counter()
        self._lengths: dict[Place, int] = {}
        self._growing: Counter[Place] = Counter()
        self._refilled: set[Place] = set()

    def begin_step(self) -> None:
        self._first_node = dispatch.next_graph_node()

    def note_operator(
        self,
        inputs: Sequence[torch.Tensor],
        fresh: Sequence[torch.UntypedStorage],
        line: Place | None,
    ) -> None:
        """Record the storages that an operator allocated, and whether it extends an old graph."""
        if line is None:
            return
        self._allocations += [(weakref.ref(storage), storage.nbytes(), line) for storage in fresh]
        if torch.is_grad_enabled() and not dispatch.in_backward_pass():
            nodes = {dispatch.graph_node_of(tensor) for tensor in inputs if tensor.requires_grad}
            earlier = {node for node in nodes if node is not None and node < self._first_node}
            if earlier or not self._chained.isdisjoint(nodes):
                self._chained.add(dispatch.next_graph_node() - 1)
            # One link is harmless, as when a loop logs the last step's loss. A chain is a leak.
            if not self._chained.isdisjoint(earlier):
                self._chaining[line] += 1

    def note_survivors(self) -> None:
        """Record which allocations are still alive. Call it steps later, before any collection."""
        for storage, size, line in self._allocations:
            if storage() is not None:
                self._surviving[line] += size
        self._allocations.clear()

    def note_insertion(self, line: Place, length: int) -> None:
        """Record that `line` adds to a container that has `length` items."""
        if line in self._lengths and length <= self._lengths[line]:
            self._refilled.add(line)
        self._lengths[line] = length
        self._growing[line] += 1

    def sites(self, places: Places, kept: int) -> list[Site]:
        """Return the top lines of the strongest kind of suspect, with `kept` split among them."""
        growing = Counter(
            {line: n for line, n in self._growing.items() if n > 1 and line not in self._refilled}
        )
        for kind, lines in (
            ("the autograd graphs of earlier steps", self._chaining),
            ("a container that only grows", growing),
            ("tensors that are never freed", self._surviving),
        ):
            if total := lines.total():
                return [
                    Site(line=places.line(line), parts={kind: round(kept * weight / total)})
                    for line, weight in lines.most_common(3)
                ]
        return []


def storages_of(tensors: Iterable[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    """Return the distinct storages of these tensors, keyed by storage id."""
    storages = [
        tensor.untyped_storage()
        for tensor in tensors
        if type(tensor) in _PLAIN_TENSOR_TYPES
        and dispatch.has_storage(tensor)
        and not tensor.is_meta
    ]
    return {dispatch.storage_id(storage): storage for storage in storages}


def storages_in_python() -> list[torch.UntypedStorage]:
    """Return the storages of all tensors that Python holds, and of their gradients."""
    tensors = [thing for thing in gc.get_objects() if type(thing) in _PLAIN_TENSOR_TYPES]
    gradients = [one.grad for one in tensors if type(one) is torch.nn.Parameter and one.is_leaf]
    return list(storages_of([*tensors, *(one for one in gradients if one is not None)]).values())


class LiveTensors:
    """Tracks a device's storages from first sight until they are freed, to find their peak.

    It starts with the storages that Python holds, except for those in `from_before`, which may
    belong to another test. Any other, such as DDP's buckets, is added when an operator takes it.
    """

    def __init__(self, device: torch.device, from_before: Container[object]) -> None:
        self._device = device
        self._live: dict[weakref.ref[torch.UntypedStorage], tuple[int, _Origin]] = {}
        # A storage may be freed on any thread, and a deque needs no lock.
        self._freed: deque[weakref.ref[torch.UntypedStorage]] = deque()
        self._held: Counter[_Origin] = Counter()
        self._at_peak: Counter[_Origin] | None = None
        self._total = self._peak = 0
        gc.collect()
        self.note([one for one in storages_in_python() if one not in from_before], EARLIER)

    def note(
        self, storages: Iterable[torch.UntypedStorage], origin: _Origin
    ) -> list[torch.UntypedStorage]:
        """Record that these storages are alive, and return the ones not seen before."""
        while self._freed:
            self._resize(self._freed.popleft(), None)
        new = []
        for storage in storages:
            if storage.device != self._device:
                continue
            reference = weakref.ref(storage)
            if reference not in self._live:
                self._live[weakref.ref(storage, self._freed.append)] = 0, origin
                new.append(storage)
            self._resize(reference, storage.nbytes())
        if self._total > self._peak:
            self._peak, self._at_peak = self._total, None
        return new

    def _resize(self, reference: weakref.ref[torch.UntypedStorage], size: int | None) -> None:
        """Update a storage's size. None means that it was freed."""
        before, origin = self._live[reference]
        growth = (size or 0) - before
        if growth < 0 and self._at_peak is None:
            self._at_peak = +self._held
        self._held[origin] += growth
        self._total += growth
        if size is None:
            del self._live[reference]
        else:
            self._live[reference] = size, origin

    def take_peak(self) -> Counter[_Origin]:
        """Return the bytes that were alive at the peak since the last call, by their origin."""
        at_peak = self._at_peak or +self._held
        self._peak, self._at_peak = 0, None
        return at_peak
