"""The `Recbench` object, which tests get from the `recbench` fixture."""

import contextlib
import inspect
import json
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar

import torch

from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank import imports
from pytest_recbench.rank.instruments.base import Step, StepWithSetup
from pytest_recbench.rank.loops import programs
from pytest_recbench.rank.loops.boundaries import StepOn
from pytest_recbench.rank.loops.handover import stopping_on_sigterm
from pytest_recbench.rank.loops.programs import Script
from pytest_recbench.rank.loops.running import iterate_batches, run_loop
from pytest_recbench.rank.phase_clock import Phase, PhaseClock
from pytest_recbench.rank.serving import NEVER_RUNS, Description, StepServer
from pytest_recbench.rank.state import BuiltInStep, TestState
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.records.metrics import Better
from pytest_recbench.settings.vocabulary import Settings, validate

_Batch = TypeVar("_Batch")
_ASYNC_OR_GENERATOR_CHECKS = (
    inspect.iscoroutinefunction,
    inspect.isgeneratorfunction,
    inspect.isasyncgenfunction,
)


class Recbench:
    """Measures one benchmark: call it with a step, or use `command`, `script`, `loop` or `iterate`.

    They share these arguments. `samples` is the number of samples per rank and step. `cycle` is the
    period of the work, in steps. `workload` holds whatever else defines the benchmark. `model` is a
    model that you sharded yourself; `command` does not take it.
    """

    def __init__(self, state: TestState) -> None:
        self._state = state
        self._called = False
        self._result: Measurement | None = None
        state.world.phases = PhaseClock(state.world.device)

    @property
    def rank(self) -> int:
        return self._state.world.rank

    @property
    def world_size(self) -> int:
        return self._state.world.size

    @property
    def device(self) -> torch.device:
        return self._state.world.device.torch

    @property
    def settings(self) -> Settings:
        """The effective settings. Each one that is read joins the benchmark's identity."""
        return self._state.usage.view

    @property
    def result(self) -> Measurement | None:
        """The measurement, or None until measuring has finished."""
        return self._result

    def phase(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Name a part of the step. Its time is the metric `phase:NAME`, and profiles show it."""
        self._state.phases.add(name)
        if torch.compiler.is_compiling():
            return torch.profiler.record_function(name)
        return Phase(name, self._state.world.phases)

    def record(
        self,
        name: str,
        value: SupportsFloat,
        *,
        better: Better = "higher",
        unit: str = "",
        exact: bool = False,
    ) -> None:
        """Gate a figure of your own. An `exact` one is the same in every run, as counters are."""
        __tracebackhide__ = True
        self._state.figures.add(name, value, better, unit, exact)

    def __call__(
        self,
        step: Callable[..., object],
        *,
        setup: Step | None = None,
        samples: int | None = None,
        cycle: int = 1,
        workload: Mapping[str, Any] | None = None,
        model: object = None,
    ) -> Measurement:
        """Measure `step`, calling it as often as needed, and the same number of times on each rank.

        `setup` runs before each step, unmeasured. What it returns, unless None, is given to `step`.
        """
        __tracebackhide__ = True
        _check_function(step, "recbench(...)", "the step")
        if isinstance(step, BuiltInStep) and samples is None:
            samples = self._state.usage.settings.samples or step.samples
        if setup is not None:
            _check_function(setup, "setup=", "the function")
            step = StepWithSetup(setup, step)
        try:
            self._result = self._server(samples, cycle, workload, model).measure(step)
        except StopIteration as error:
            raise RecbenchError(
                "the step raised StopIteration: its batches ran out. recbench calls it as often as "
                "it needs, so use `for batch in recbench.iterate(loader)`, or cycle them, for "
                "instance with itertools.cycle(batches)"
            ) from error
        return self._result

    def script(
        self,
        *command: str | os.PathLike[str] | float,
        step_on: StepOn | None = None,
        samples: int | None = None,
        cycle: int = 1,
        workload: Mapping[str, Any] | None = None,
        model: object = None,
    ) -> Measurement:
        """Run a script as torchrun would, and measure its loop. `"-m", "package.module"` works too.

        Its path is relative to the calling file. Without a command, the settings `script` and
        `args` give one.
        """
        __tracebackhide__ = True
        state = self._state
        if command:
            caller = inspect.stack(0)[1].frame.f_globals.get("__file__", state.setup_cost.test_file)
            script = Script.of(command, Path(caller).parent)
        else:
            script = Script.of_settings(state.usage.view)
        description = self._description(samples, cycle, workload, model)
        step_on = step_on or state.usage.settings.step_on
        self._result = programs.run_script(script, step_on, description, state)
        return self._result

    def command(
        self,
        *words: str | os.PathLike[str] | float,
        step_on: str | None = None,
        samples: int | None = None,
        cycle: int = 1,
        workload: Mapping[str, Any] | None = None,
    ) -> Measurement:
        """Run a command as you would type it, and measure the loop of the processes that train.

        Pass separate arguments, or one line for bash. With neither, the `command` setting is used.
        """
        __tracebackhide__ = True
        state = self._state
        if len(words) == 1 and isinstance(words[0], str):
            line = validate("command", words[0], "recbench.command")
        elif words:
            line = shlex.join(map(imports.on_this_side, validate("args", words, "the command")))
        else:
            line = state.usage.view.command
        if not (line and isinstance(step_on, str | None)):
            raise RecbenchError(
                'give the command, and any step_on by name: recbench.command("bash", "train.sh")'
            )
        description = self._description(samples, cycle, workload, None)
        step_on = step_on or state.usage.settings.step_on
        self._result = programs.run_command(line, step_on, description, state)
        return self._result

    def loop(
        self,
        function: Callable[[], object],
        *,
        step_on: StepOn | None = None,
        samples: int | None = None,
        cycle: int = 1,
        workload: Mapping[str, Any] | None = None,
        model: object = None,
    ) -> Measurement:
        """Call a function that owns its training loop, and end it when there are enough steps."""
        __tracebackhide__ = True
        _check_function(function, "recbench.loop(...)", "the function")
        server = self._server(samples, cycle, workload, model)
        with stopping_on_sigterm():
            step_on = step_on or self._state.usage.settings.step_on
            self._result = run_loop(function, "the loop", step_on, server, self._state)
        return self._result

    def iterate(
        self,
        loader: Iterable[_Batch],
        *,
        samples: int | None = None,
        cycle: int = 1,
        workload: Mapping[str, Any] | None = None,
        model: object = None,
    ) -> Iterator[_Batch]:
        """Yield as many batches as are needed, and measure the body of the `for` loop over them."""
        __tracebackhide__ = True
        server, state = self._server(samples, cycle, workload, model), self._state

        def batches() -> Iterator[_Batch]:
            __tracebackhide__ = True
            self._result = yield from iterate_batches(loader, server, state)

        return batches()

    def _server(
        self, samples: int | None, cycle: int, workload: Mapping[str, Any] | None, model: object
    ) -> StepServer:
        __tracebackhide__ = True
        if self._state.sandbox.job.sandbox.command:
            raise RecbenchError(programs.ONLY_A_COMMAND)
        return StepServer(self._state, self._description(samples, cycle, workload, model))

    def _description(
        self, samples: int | None, cycle: int, workload: Mapping[str, Any] | None, model: object
    ) -> Description:
        __tracebackhide__ = True
        if self._called:
            raise RecbenchError(
                "recbench(...) can be called once per test; use parametrize or a sweep for more. "
                "recbench.iterate starts its loader again, and so needs no loop over epochs"
            )
        for name, value in (("samples", 1 if samples is None else samples), ("cycle", cycle)):
            if type(value) is not int or value < 1:
                raise RecbenchError(f"{name} must be an int of at least 1, not {value!r}")
        settings = self._state.usage.settings
        cycle = settings.cycle if cycle == 1 else cycle
        description = Description(samples or settings.samples, cycle, _as_json(workload), model)
        self._called = True
        return description


def _check_function(function: object, taker: str, what: str) -> None:
    __tracebackhide__ = True
    if not callable(function):
        raise RecbenchError(
            f"{taker} got {type(function).__name__}: pass {what} without calling it"
        )
    if any(is_kind(function) for is_kind in _ASYNC_OR_GENERATOR_CHECKS):
        raise RecbenchError(NEVER_RUNS)


def _as_json(workload: Mapping[str, Any] | None) -> Any:
    try:
        return json.loads(json.dumps(dict(workload or {}), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise RecbenchError(
            f"workload is stored with the baseline, so it must be a dict of JSON values: {error}"
        ) from None
