"""Recording a step's communication, for `--recbench-record`."""

import contextlib
import time
import timeit
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pytest_recbench._compat import dispatch, distributed
from pytest_recbench._compat.names import WAIT_TENSOR
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.measuring import Recorded
from pytest_recbench.rank.devices import Device
from pytest_recbench.rank.instruments.base import Step, prepared
from pytest_recbench.rank.instruments.watching import (
    StepWatcher,
    by_name,
    tensors_in,
    watching_waits,
)
from pytest_recbench.records.traces import (
    MAX_GAP,
    Membership,
    RankCalls,
    TensorFacts,
    describe,
    kind_of,
)


class _Recorder(StepWatcher):
    """Records each collective, where the step waits for it, and the compute time (gap) between."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device
        self._overhead = self._gap = self._since = 0.0
        self.part = RankCalls()
        self.step = 0
        self.problem: str | None = None
        # Collectives not yet waited for, by the id of their handle. Holding the handle keeps its id
        # unique, and makes torch return the same Python wrapper each time.
        self._pending: dict[int, tuple[object, int]] = {}

    def measure_overhead(self) -> None:
        """Measure the time that this mode adds to each operator, to subtract it from the gaps."""
        tensor = torch.zeros(1)
        plain = min(timeit.repeat(tensor.neg_, number=20, repeat=5))
        with self:
            watched = min(timeit.repeat(tensor.neg_, number=20, repeat=5))
        self._overhead, self._since = (watched - plain) / 20, time.perf_counter()

    @contextlib.contextmanager
    def outside_gaps(self) -> Iterator[None]:
        """Exclude the block's time from the gaps. On a GPU, a gap ends once the stream is idle."""
        if not self.is_steps_own_work():
            yield
            return
        self._device.wait_for_stream()
        self._gap += time.perf_counter() - self._since
        yield
        self._device.wait_for_stream()
        self._since = time.perf_counter()

    def _take_gap(self) -> float:
        gap, self._gap = self._gap, 0.0
        return min(MAX_GAP, round(max(0.0, gap), 6))

    def end_step(self) -> None:
        """Store the time since the step's last recorded call as that call's `gap_after`.

        If the step made no call, its time carries over to the next call's gap.
        """
        with self.outside_gaps():
            if self.part.calls and (last := self.part.calls[-1]).step == self.step:
                last.gap_after = self._take_gap()

    def end_cycle(self) -> None:
        """Add trailing steps without calls to the first call's gap, as a replay wraps around."""
        if self.part.calls:
            self._gap += self.part.calls[0].gap
            self.part.calls[0].gap = self._take_gap()

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = dispatch.operator_name(func)
        self._gap -= self._overhead
        if name != WAIT_TENSOR and not kind_of(name):
            return func(*args, **kwargs)
        with self.outside_gaps():
            result = func(*args, **kwargs)
            if name == WAIT_TENSOR:
                self.waited(getattr(args[0], "elem", args[0]).untyped_storage())
                return result
            try:
                self._issued(name, by_name(func, args, kwargs), result)
            except RecbenchError as error:  # the step must go on, or the other ranks would hang
                self.problem = str(error)
            return result

    def _issued(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        """Record a collective, and remember the handle by which the step will wait for it."""
        functional = "process_group" not in arguments
        if functional:
            group = arguments["group_name"]
            if isinstance(group, str):
                group = distributed.group_named(group)
            if kind_of(name) in ("all_gather", "reduce_scatter", "all_to_all"):
                arguments.setdefault("out", result)
        else:
            group = arguments["process_group"]
        if isinstance(group, torch.ScriptObject):
            group = dist.ProcessGroup.unbox(group)
        members = Membership(
            name=group.group_name, ranks=tuple(dist.get_process_group_ranks(group))
        )
        call = describe(name, dispatch.map_tensors(_facts, arguments))
        call.step, call.gap = self.step, self._take_gap()
        position = self.part.add(call, members)
        handle: object
        if arguments.get("async_op") is False or result is None:
            self.part.wait(position, self.step)
            return
        if functional:
            handle = tensors_in(result)[0].untyped_storage()
        else:
            handle = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        self._pending[id(handle)] = (handle, position)

    def waited(self, handle: object) -> None:
        """Record a wait for the pending collective with this `Work` or output storage."""
        if self.is_steps_own_work() and (found := self._pending.pop(id(handle), None)):
            self.part.wait(found[1], self.step, self._take_gap())


def _facts(tensor: torch.Tensor) -> TensorFacts:
    return TensorFacts(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def record_steps(step: Step, steps: int, device: Device) -> Recorded:
    """Run steps, and return this rank's communication calls for a later replay."""
    __tracebackhide__ = True
    recorder = _Recorder(device)
    recorder.measure_overhead()
    with watching_waits(recorder.waited, recorder.outside_gaps), recorder:
        for recorder.step in range(steps):
            with recorder.outside_gaps():
                run = prepared(step)
            run()
            recorder.end_step()
    recorder.end_cycle()
    return Recorded(part=recorder.part, problem=recorder.problem)
