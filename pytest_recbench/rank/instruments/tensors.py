"""The bytes of the tensors that are alive during a step, and the lines that made them."""

import gc
import weakref
from collections import Counter, deque
from collections.abc import Container, Iterable

import torch

from pytest_recbench._compat import dispatch
from pytest_recbench.rank.instruments.places import Place

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_Origin = tuple[Place | None, str]
"""The line and the operator that made a tensor."""
EARLIER: _Origin = (None, "made before the step")


def storages_of(tensors: Iterable[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
    """Return the storages of these tensors, each once, by an id."""
    storages = [
        tensor.untyped_storage()
        for tensor in tensors
        if type(tensor) in _PLAIN and dispatch.has_storage(tensor) and not tensor.is_meta
    ]
    return {dispatch.storage_id(storage): storage for storage in storages}


def storages_in_python() -> list[torch.UntypedStorage]:
    """Return the storages of all tensors that Python holds, and of their gradients."""
    tensors = [thing for thing in gc.get_objects() if type(thing) in _PLAIN]
    gradients = [one.grad for one in tensors if type(one) is torch.nn.Parameter and one.is_leaf]
    return list(storages_of([*tensors, *(one for one in gradients if one is not None)]).values())


class LiveTensors:
    """Follows a device's storages from when they are first seen until they are freed.

    It begins with those that Python holds. Any other, such as DDP's buckets, is seen when an
    operator takes it. So is one in `from_before`, which may belong to another test.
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
        """Take note of storages that are alive now. Returns those that were not known."""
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
