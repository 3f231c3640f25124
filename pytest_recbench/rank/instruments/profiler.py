"""Profiling a few steps, outside the timed window."""

import base64
import contextlib
import gzip
import json
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.autograd.profiler import profile, record_function

from pytest_recbench.diagnosis import traces
from pytest_recbench.diagnosis.profiles import LINE_SEPARATOR, memory_in_use, summarise
from pytest_recbench.diagnosis.timeline import Timeline
from pytest_recbench.diagnosis.traces import read_events
from pytest_recbench.protocol.measuring import Profiled, TakeProfile, TakeTrace, TraceTaken
from pytest_recbench.rank import host, own_profilers
from pytest_recbench.rank.instruments.base import Step, StepWithSetup
from pytest_recbench.rank.instruments.call_sites import Places
from pytest_recbench.rank.instruments.compilation import has_compiled
from pytest_recbench.rank.instruments.device_state import watching_state
from pytest_recbench.rank.instruments.python import LineTracer
from pytest_recbench.rank.world import World
from pytest_recbench.records.counts import Line


def take_profile(
    step: Step, command: TakeProfile, world: World, places: Places, own_phases: Collection[str]
) -> Profiled:
    """Profile a few steps, and return this rank's time by activity and source line."""
    __tracebackhide__ = True
    if own_profilers.has_own_profiler():
        return Profiled(summary=None)
    tracer, resident = LineTracer(places), host.resident_memory()
    starts = []

    def traced(work: Step) -> None:
        starts.append(time.perf_counter_ns())
        # Dynamo would try to compile a tracing function.
        with contextlib.nullcontext() if has_compiled() else tracer:
            work()

    with watching_state(world) as state:
        events = read_events(json.loads(_trace(step, command.steps, world, traced)))
    if len(events.steps) != len(starts):
        return Profiled(summary=None)  # the step runs a profiler of its own
    # Map our clock to the profiler's. Each span opens just before we read ours, so the largest
    # difference is the closest to the true offset.
    offset = max(span.start - at / 1000 for span, at in zip(events.steps, starts, strict=True))
    texts = {place: _as_text(places.line(place)) for place in {place for _, place in tracer.marks}}
    lines = [(at / 1000 + offset, texts[place]) for at, place in tracer.marks]
    timeline = Timeline(events, lines, own_phases)
    return Profiled(summary=summarise(timeline, memory_in_use(events, resident)), state=state)


def _as_text(line: Line | None) -> str:
    return f"{line.file}:{line.number}{LINE_SEPARATOR}{line.code}" if line else ""


def take_trace(step: Step, command: TakeTrace, world: World) -> TraceTaken:
    """Profile a few steps with stacks and shapes, and return the compressed trace file."""
    __tracebackhide__ = True
    resident = host.resident_memory()
    if own_profilers.has_own_profiler():
        return TraceTaken(packed="", resident=0)
    raw = _trace(
        step, command.steps, world, lambda work: work(), with_stack=True, record_shapes=True
    )
    return TraceTaken(packed=base64.b64encode(gzip.compress(raw, 3)).decode(), resident=resident)


def _trace(
    step: Step, steps: int, world: World, run: Callable[[Step], object], **options: Any
) -> bytes:
    """Run steps through `run` under torch's profiler, and return the Chrome trace as JSON."""
    __tracebackhide__ = True
    device = world.device
    device.synchronize()
    with (
        _labelling(),
        profile(
            use_device=device.profiler_name, use_kineto=True, profile_memory=True, **options
        ) as profiler,
    ):
        world.barrier()
        for _ in range(steps):
            work = step
            if isinstance(step, StepWithSetup):
                device.synchronize()
                with record_function(traces.SETUP):
                    work = step.prepare()
                    device.synchronize()
                    world.barrier()
            with record_function(traces.STEP):
                run(work)
        device.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        return path.read_bytes()


@contextlib.contextmanager
def _labelling() -> Iterator[None]:
    """Label what the profiler would not otherwise show: waits, the backward pass, and layers."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_labelled(dist.Work, "wait", traces.WAIT))
        if not has_compiled():  # a new hook or function would make it compile again
            stack.enter_context(_labelled(torch.autograd, "backward", traces.BACKWARD))
            layers, hooks = _LayerLabels(), torch.nn.modules.module
            stack.enter_context(hooks.register_module_forward_pre_hook(layers.enter))
            stack.enter_context(hooks.register_module_forward_hook(layers.leave, always_call=True))
        yield


def _labelled(owner: object, name: str, label: str) -> contextlib.AbstractContextManager[object]:
    """Patch a function or method so that the profiler shows its calls under `label`."""
    plain = getattr(owner, name)

    def labelled(*args: Any, **kwargs: Any) -> Any:
        with record_function(label):
            return plain(*args, **kwargs)

    return mock.patch.object(owner, name, labelled)


class _LayerLabels:
    """Forward hooks that label each module's call with its path, leaving out DDP and DMP."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._open: list[tuple[torch.nn.Module, record_function]] = []

    def enter(self, module: torch.nn.Module, _: object) -> None:
        if id(module) not in self._names:
            self._name(module, type(module).__name__, root=True)
        self._open.append((module, record_function(traces.LAYER + self._names[id(module)])))
        self._open[-1][1].__enter__()

    def leave(self, module: torch.nn.Module, *_: object) -> None:
        if self._open and self._open[-1][0] is module:
            self._open.pop()[1].__exit__(None, None, None)

    def _name(self, module: torch.nn.Module, path: str, root: bool = False) -> None:
        self._names[id(module)] = path
        wrapper = type(module).__name__ in ("DistributedModelParallel", "DistributedDataParallel")
        for name, child in module.named_children():
            if id(child) not in self._names:
                inner = path if wrapper else f"{path}.{name}"
                self._name(
                    child, type(child).__name__ if root and wrapper else inner, root and wrapper
                )
