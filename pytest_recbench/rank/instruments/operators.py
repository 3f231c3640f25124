"""Counting a step's operators, collectives and host reads, with the call site of each."""

import contextlib
import inspect
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import rebuild_tensor
from torch.utils.flop_counter import flop_registry

from pytest_recbench._compat import dispatch
from pytest_recbench._compat.names import READ_SCALAR, TO_COPY, UNSAFE_VIEW
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.base import Totals
from pytest_recbench.rank.instruments.call_sites import Place, Places, SiteTally, frames_of_step
from pytest_recbench.rank.instruments.memory import EARLIER, LeakSuspects, LiveTensors, storages_of
from pytest_recbench.rank.instruments.watching import (
    StepWatcher,
    as_collective,
    by_name,
    tensors_in,
    watching_host_reads,
    watching_synchronizations,
)
from pytest_recbench.records.counts import Site
from pytest_recbench.records.metrics import PEAK
from pytest_recbench.records.traces import POINT_TO_POINT

_MOST_SHAPES = 200
COLLECTIVE_COUNTERS = ("collective_calls", "collective_bytes")
OPERATOR_COUNTERS = ("ops", "flops", "allocated_bytes", "host_reads", PEAK)
# Each hands the host a value, or a size, that depends on the tensor's contents.
_VALUE_READS = {
    READ_SCALAR: "item",
    "aten::equal": "equal",
    "aten::is_nonzero": "item",
    "aten::item": "item",
    "aten::masked_select": "masked_select",
    "aten::nonzero": "nonzero",
}
_COPIES = ("aten::copy_", TO_COPY)
_MASKS = (torch.bool, torch.uint8)
_TO_HOST = "cpu"
"""`Tensor.cpu` does nothing on a CPU rank, but counts as a host read, since on a GPU it waits."""


class FirstShapes:
    """Records the line and operator at which each tensor shape first appears.

    A changed shape spreads through the step, and its first appearance is nearest the cause.
    """

    def __init__(self) -> None:
        self._seen: set[torch.Size] = set()
        self._by_line: dict[Place, dict[str, str]] = defaultdict(dict)

    def note(self, line: Place, operator: str, arguments: Mapping[str, object]) -> None:
        for name, value in arguments.items():
            is_array = isinstance(value, torch.Tensor) and not value.is_nested and value.dim()
            if is_array and len(self._seen) < _MOST_SHAPES:
                assert isinstance(value, torch.Tensor)
                if value.shape not in self._seen:
                    self._seen.add(value.shape)
                    label = f"{'input' if name == 'self' else name} of {operator}"
                    self._by_line[line].setdefault(label, " × ".join(map(str, value.shape)))

    def add_to(self, sites: Sequence[Site], places: Places) -> None:
        by_line = {places.line(place): shapes for place, shapes in self._by_line.items()}
        for site in sites:
            site.shapes = by_line.get(site.line, {})


class ArrivalWatcher(StepWatcher):
    """Records when the rank reaches each collective, apart from point-to-point calls."""

    def __init__(self) -> None:
        super().__init__()
        self.arrivals: list[float] = []

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        collective = as_collective(func, args)
        if collective and collective.kind not in POINT_TO_POINT:
            self.arrivals.append(time.perf_counter())
        return func(*args, **kwargs)


class OperatorCounter(ArrivalWatcher):
    """Counts operators over passes. `totals` covers the current pass, and `sites` all of them."""

    def __init__(
        self, device: Device, places: Places, suspects: LeakSuspects, live: LiveTensors | None
    ) -> None:
        """Pass None as `live` for a compiled step, of which only the collectives are counted."""
        super().__init__()
        self.totals: Totals = {}
        self.sites: dict[str, SiteTally] = defaultdict(SiteTally)
        self.views: set[str] = set()
        self.in_backward = 0
        self._device, self._places, self._suspects = device, places, suspects
        self._live, self._compiled = live, live is None
        self._passes = 0
        self._forward_lines: dict[int, Place | None] = {}
        """The user's line that created each autograd node, by the node's number."""
        self.shapes = FirstShapes()
        self._last_cpu_call: tuple[int, Place | None, Place | None] | None = None

    def begin_pass(self) -> Totals:
        names = COLLECTIVE_COUNTERS if self._compiled else COLLECTIVE_COUNTERS + OPERATOR_COUNTERS
        self.totals, self._last_cpu_call = {name: Counter() for name in names}, None
        return self.totals

    def end_pass(self) -> None:
        """Record the pass's peak of live tensors.

        The first pass has none: it serves to discover the tensors that Python does not hold.
        """
        at_peak = self._live.take_peak() if self._live else {}
        for (line, label), size in at_peak.items() if self._passes else ():
            self._add(PEAK, label, size, line)
        self._passes += 1

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if collective := as_collective(func, args):
            where = self._where()
            self._add("collective_calls", collective.kind, 1, *where)
            self._add("collective_bytes", collective.kind, collective.bytes, *where)
            return super().run_operator(func, args, kwargs)
        if torch.is_inference_mode_enabled() and dispatch.is_composite(func):
            with self:  # Decompose it as autograd would, such as `linear` into `addmm`.
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if not (self._compiled or func.namespace == "profiler" or _receives_tensor(func)):
            self._count_operator(func, args, kwargs, result)
        return result

    def _where(self) -> tuple[Place | None, Place | None]:
        """Return the user's and a library's line. Backward work is charged to its forward line."""
        line, library = self._places.here()
        if (node := dispatch.running_graph_node()) is not None:
            return self._forward_lines.get(node) or line, library
        # Autograd has made this operator's node by the time that a dispatch mode sees it.
        self._forward_lines.setdefault(dispatch.next_graph_node() - 1, line)
        return line, library

    def _add(
        self, metric: str, part: str, amount: int, line: Place | None, library: Place | None = None
    ) -> None:
        self.totals[metric][part] += amount
        self.sites[metric].add(line, part, amount, library)

    def _count_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = dispatch.operator_name(func)
        label = name.removeprefix("aten::")
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        line, library = self._where()
        self.in_backward += dispatch.in_backward_pass()
        if _is_view(func, name):
            self.views.add(label)
            self.totals["ops"][label] += 1
        else:
            self._add("ops", label, 1, line)
            if line and not (self._passes or dispatch.in_backward_pass()):
                self.shapes.note(line, label, by_name(func, args, kwargs))
        if formula := flop_registry.get(func.overloadpacket):
            self._add("flops", label, int(formula(*args, **kwargs, out_val=result)), line)
        given = storages_of(inputs)
        fresh = [storage for key, storage in storages_of(outputs).items() if key not in given]
        # An operator that declares an alias allocates nothing, even set_, which swaps storage.
        if any(value.alias_info for value in dispatch.schema_of(func).returns):
            fresh = []
        if size := sum(storage.nbytes() for storage in fresh):
            self._add("allocated_bytes", label, size, line)
        assert self._live is not None
        self._live.note(fresh, (line, label))
        # A batch from NumPy or from a worker is the result of no operator.
        arrived = self._live.note(given.values(), (line, label) if self._passes else EARLIER)
        arrived = arrived if self._passes else []
        computes = not (label in self.views or name in _VALUE_READS)
        self._suspects.note_operator(inputs if computes else [], [*fresh, *arrived], line)
        on_device = [tensor for tensor in inputs if tensor.device == self._device.torch]
        if not self._device.uses_host_memory and _is_blocking_upload(func, args, kwargs, result):
            self._add("host_reads", "blocking copy to device", 1, line, library)
        if not on_device:
            return
        if read := _VALUE_READS.get(name) or _hidden_read(func, label, args, kwargs):
            self._read(read, on_device[0])
        elif not self._device.uses_host_memory and any(tensor.is_cpu for tensor in outputs):
            self._add("host_reads", "copy to host", 1, line, library)

    def _read(self, kind: str, tensor: torch.Tensor) -> None:
        """Count a host read of `tensor`. One right after its `.cpu()` replaces that count."""
        storage = next(iter(storages_of([tensor])), 0)
        # On a GPU, `x.cpu().tolist()` waits once, and so does `x.tolist()`.
        if self._last_cpu_call and self._last_cpu_call[0] == storage:
            self._add("host_reads", _TO_HOST, -1, *self._last_cpu_call[1:])
        line, library = self._where()
        self._add("host_reads", kind, 1, line, library)
        self._last_cpu_call = (storage, line, library) if kind == _TO_HOST else None

    def watching_host_methods(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that counts the host reads and waits that bypass the dispatcher."""
        if self._compiled:
            return contextlib.nullcontext()
        if self._device.uses_host_memory:
            return watching_host_reads(self._read, also=[_TO_HOST])
        return watching_synchronizations(self._waited)

    def _waited(self, kind: str) -> None:
        if not self._device.is_synchronizing:
            self._add("host_reads", kind, 1, *self._where())


def _receives_tensor(func: Any) -> bool:
    """Return whether the operator is part of unpickling a tensor from another process.

    A loader does that as its workers finish, so chance decides in which step it falls.
    """
    return dispatch.operator_name(func) in ("aten::empty", "aten::set_") and any(
        frame.f_code is rebuild_tensor.__code__ for frame in frames_of_step(inspect.currentframe())
    )


def _is_view(func: Any, name: str) -> bool:
    return bool(func.is_view or torch.Tag.inplace_view in func.tags or name == UNSAFE_VIEW)


def _is_blocking_upload(func: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Return whether this copies from the host to a device, and then waits for its stream."""
    name = dispatch.operator_name(func)
    if name == "aten::lift_fresh":  # `torch.tensor(data, device=...)` hides its copy.
        return not result.is_cpu and result.numel() > 0
    if name not in _COPIES:
        return False
    source = tensors_in(args)[-1]
    is_upload = source.is_cpu and source.numel() > 0 and not result.is_cpu
    return is_upload and not by_name(func, args, kwargs).get("non_blocking")


def _hidden_read(func: Any, label: str, args: Any, kwargs: Any) -> str | None:
    """Return a label if the operator must read its input's values to size its result."""
    if label in ("index", "index_put", "index_put_"):
        masks = [index for index in args[1] if index is not None and index.dtype in _MASKS]
        # Assigning one number through one mask is done as a masked_fill, which reads nothing.
        fills = label != "index" and len(masks) == 1 and args[2].numel() == 1
        return "mask indexing" if masks and not fills else None
    if func.namespace != "aten" or torch.Tag.dynamic_output_shape not in func.tags:
        return None
    if by_name(func, args, kwargs).get("output_size") is not None:
        return None
    return "unique" if "unique" in label else label
