"""Reading torch.profiler traces, and converting them for trace viewers.

`read_events` parses a trace, and `Contexts` says which phase, layer and operator a thread was in at
any moment. Times are in microseconds.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from pytest_recbench.records.traces import kind_of

STEP = "recbench::step"
SETUP = "recbench::setup"
WAIT = "recbench::wait"
LAYER = "recbench::layer "
BACKWARD = "## backward ##"
AUTOGRAD = "autograd::engine::evaluate_function: "
OTHER = "other"
PHASES = (
    "input distribution",
    "lookup",
    "output distribution",
    "dense forward",
    "backward",
    "optimizer",
)
# One pattern for each of PHASES, matching the labels of old and new torch and TorchRec.
_PHASE_PATTERNS = [
    r"\[(splits|tensors)_dist\]|## (\w+_)?sparse_data_dist|## all2all_data:|## KJT\w*Awaitable",
    r"\[lookup\]|## start_embedding_lookup|fbgemm::\w*embedding\w*lookup|(Split|Dense)Lookup",
    r"\[output_dist|## (\w*Embedding\w*Awaitable|alltoall_fwd)|All2All_\w+_(Req|Wait)$",
    r"DistributedDataParallel\.forward|## forward|" + LAYER,
    r"## (emb_)?backward|" + AUTOGRAD,
    r"Optimizer\.(step|zero_grad)|## (optimizer|zero_grad)",
]
_PHASE = re.compile("|".join(f"(?P<p{n}>{text})" for n, text in enumerate(_PHASE_PATTERNS)))
_ON_HOST = ("cpu_op", "operator", "user_annotation", "python_function")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_FORWARD = "dense forward"
MERGED = "recbenchMerged"
"""The key that marks a trace file as the merge of several ranks' traces."""
_PYTHON = "python_function"
_PYTHON_THREAD_OFFSET = 10**7


def phase_of(label: str) -> str | None:
    """Return the built-in phase that a profiler label starts, if any."""
    found = _PHASE.match(label)
    return PHASES[int(found.lastgroup[1:])] if found and found.lastgroup else None


def collective_of(name: str) -> str | None:
    """Return the kind of collective that a c10d operator, or a gloo or NCCL label, names."""
    return kind_of(re.sub(r"^(gloo|nccl):", "c10d::", name))


def is_step(label: str) -> bool:
    return label == STEP or label.startswith("ProfilerStep#")


def operator_name(name: str) -> str:
    return name.removeprefix(AUTOGRAD).removeprefix("aten::")


@dataclass(frozen=True, slots=True)
class Span:
    """A trace event with a duration."""

    start: float
    end: float
    name: str
    category: str
    thread: object
    args: Mapping[str, Any]

    @property
    def is_operator(self) -> bool:
        return self.category in ("cpu_op", "operator")


@dataclass(frozen=True, slots=True)
class Allocation:
    time: float
    thread: object
    address: int
    bytes: int
    """Negative when memory is freed."""
    total: int
    on_device: bool


@dataclass
class Events:
    """The events of one rank's trace, sorted by kind."""

    threads: dict[object, list[Span]] = field(default_factory=lambda: defaultdict(list))
    launches: dict[int, Span] = field(default_factory=dict)
    """The host's calls of CUDA, by the correlation id that links each to its kernel."""
    kernels: list[Span] = field(default_factory=list)
    transfers: list[Span] = field(default_factory=list)
    """gloo's collectives, each from the moment that a gloo thread starts it."""
    allocations: list[Allocation] = field(default_factory=list)
    steps: list[Span] = field(default_factory=list)


def read_events(document: Mapping[str, Any]) -> Events:
    events = Events()
    timed = [raw for raw in document["traceEvents"] if raw.get("ph") in ("X", "i") and "ts" in raw]
    # Count from zero, since a float cannot hold fractions of a microsecond since 1970.
    origin = min((float(raw["ts"]) for raw in timed), default=0.0)
    for raw in timed:
        start, args = float(raw["ts"]) - origin, raw.get("args") or {}
        name, category, thread = str(raw["name"]), str(raw.get("cat")).lower(), raw.get("tid")
        if name == "[memory]":
            size, total = int(args["Bytes"]), int(args.get("Total Allocated", 0))
            on_device = args.get("Device Type", 0) != 0
            events.allocations.append(
                Allocation(start, thread, int(args["Addr"]), size, total, on_device)
            )
        if raw["ph"] != "X":
            continue
        span = Span(start, start + float(raw["dur"]), name, category, thread, args)
        if category in _ON_DEVICE:
            events.kernels.append(span)
        elif category in _LAUNCHES:
            events.launches[args.get("correlation", -1)] = span
        elif category in _ON_HOST and name.startswith("gloo:"):
            events.transfers.append(span)
        elif category in _ON_HOST:
            events.threads[thread].append(span)
            events.steps += [span] if is_step(name) else []
    for spans in (*events.threads.values(), events.kernels, events.transfers, events.steps):
        spans.sort(key=lambda span: (span.start, -span.end))
    events.allocations.sort(key=lambda allocation: allocation.time)
    return events


@dataclass(frozen=True, slots=True)
class Context:
    """What a thread is in the middle of at one moment."""

    built_in_phase: str = ""
    own_phase: str = ""
    """The phase that the user has marked, if any."""
    layer: str = ""
    operator: str = ""
    """The outermost operator, which is the one that the code called."""
    collective: str = ""
    in_wait: bool = False
    origin: float | None = None
    """In the backward pass, the time at which the matching forward operator ran."""

    @property
    def phase(self) -> str:
        return ": ".join(filter(None, [self.own_phase, self.built_in_phase])) or OTHER


def innermost(spans: Sequence[Span]) -> Iterator[tuple[float, list[Span]]]:
    """Yield each moment at which the stack of open spans changes, with that stack."""
    stack: list[Span] = []
    now = 0.0
    for span in [*spans, None]:
        while stack and (span is None or stack[-1].end <= span.start):
            now = max(now, stack.pop().end)
            yield now, stack
        if span:
            stack.append(span)
            now = span.start
            yield now, stack


class Contexts:
    """One thread's `Context` over time.

    A trace's threads share `forwards`, which maps autograd sequence numbers to the layer and time
    of the forward operator. So build the thread that runs the forward pass first.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        own_phases: Collection[str],
        forwards: dict[int, tuple[str, float]],
    ) -> None:
        self._own_phases, self._forwards = own_phases, forwards
        self.edges: list[float] = []
        """The moments at which the context changes."""
        self.calls: list[tuple[float, Context]] = []
        """The start and context of each outermost operator, and of each collective."""
        self._contexts: list[Context] = []
        nested = [Context()]
        # A loop's step may end within another span, such as the optimizer's, and so not nest.
        labelled = [s for s in spans if s.category != "python_function" and not is_step(s.name)]
        for moment, stack in innermost(labelled):
            if len(stack) < len(nested):
                del nested[len(stack) + 1 :]
            else:
                outer, inner = nested[-1], self._enter(nested[-1], stack[-1])
                if (outer.operator, outer.collective) != (inner.operator, inner.collective):
                    self.calls.append((moment, inner))
                nested.append(inner)
            if not self._contexts or nested[-1] != self._contexts[-1]:
                self.edges.append(moment)
                self._contexts.append(nested[-1])

    def at(self, moment: float) -> Context:
        index = bisect.bisect(self.edges, moment)
        return self._contexts[index - 1] if index else Context()

    def _enter(self, context: Context, span: Span) -> Context:
        """Return the context inside `span`, given the one around it."""
        name, phase = span.name, phase_of(span.name)
        if phase and _starts_own_phase(phase, context.built_in_phase):
            context = replace(context, built_in_phase=phase)
        if name in self._own_phases:
            return replace(context, own_phase=name)
        if name == WAIT:
            return replace(context, in_wait=True)
        if name.startswith(LAYER):
            return replace(context, layer=name.removeprefix(LAYER))
        if not span.is_operator:
            return context
        if not context.collective and (collective := collective_of(name)):
            return replace(context, collective=collective)
        number = span.args.get("Sequence number")
        if context.built_in_phase != "backward":
            if number is not None:
                self._forwards[number] = (context.layer, span.start)
        elif name.startswith(AUTOGRAD) and number in self._forwards:
            layer, origin = self._forwards[number]
            context = replace(context, layer=layer, origin=origin)
        if context.operator or context.collective:
            return context
        return replace(context, operator=operator_name(name))


def _starts_own_phase(inner: str, outer: str) -> bool:
    """Return whether a label of the phase `inner` starts that phase when nested in `outer`."""
    if outer == "optimizer":
        # Given a closure, as by Lightning, an optimizer runs the model and its backward pass.
        return inner in (_FORWARD, "backward")
    # The backward pass runs modules and lookups of its own, and a lookup runs modules.
    return outer != "backward" and not (inner == _FORWARD and outer)


def folded_stacks(events: Events) -> str:
    """Return each stack and its microseconds on a line, as flamegraph.pl and speedscope read."""
    totals: dict[str, float] = defaultdict(float)
    for spans in events.threads.values():
        changes = [
            (moment, ";".join(_frame_name(span.name) for span in stack))
            for moment, stack in innermost(spans)
        ]
        for (start, stack), (end, _) in pairwise(changes):
            totals[stack] += end - start
    for kernel in events.kernels:
        totals[f"GPU;{_frame_name(kernel.name)}"] += kernel.end - kernel.start
    return "".join(f"{stack} {time:.0f}\n" for stack, time in totals.items() if stack and time >= 1)


def _frame_name(name: str) -> str:
    return name.replace(";", ",").replace("\n", " ")


def as_part_of_merged(document: Mapping[str, Any], rank: int, origin: int) -> Iterator[Any]:
    """Yield one rank's events for a merged trace.

    Process and flow ids are made unique to the rank. Times are shifted to count from `origin`,
    which is in nanoseconds.
    """
    shift = (document.get("baseTimeNanoseconds", origin) - origin) / 1000
    events = [event for event in document["traceEvents"] if "pid" in event]
    used = {event["pid"] for event in events if event.get("ph") == "X" and event["cat"] != "Trace"}
    on_device = {event["pid"] for event in events if event.get("cat") == "kernel"}
    numbers = {pid: 100 * (rank + 1) + index for index, pid in enumerate(sorted(used, key=str))}
    for pid, number in numbers.items():
        name = f"rank {rank}{' GPU' if pid in on_device else ''}"
        yield {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
    # Python calls get their own track: labels straddle them, and Perfetto drops such overlaps.
    for pid, tid in {(e["pid"], e["tid"]) for e in events if e.get("cat") == _PYTHON}:
        where = {"pid": numbers[pid], "tid": tid + _PYTHON_THREAD_OFFSET}
        yield {"ph": "M", "name": "thread_name", **where, "args": {"name": f"Python in {tid}"}}
    for event in events:
        if event.get("cat") == _PYTHON:
            event = event | {"tid": event["tid"] + _PYTHON_THREAD_OFFSET}
        if event["pid"] in numbers and not str(event.get("name")).startswith("process_"):
            moved = {"pid": numbers[event["pid"]], "ts": event.get("ts", 0) + shift}
            yield event | moved | ({"id": (rank << 40) + event["id"]} if "id" in event else {})
