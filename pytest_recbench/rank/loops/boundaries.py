"""Detecting where the steps of a user's loop end.

A boundary is a `pytest_recbench.tick()`, or the return of an optimizer's `step`, of a TorchRec
pipeline's `progress`, or of the function that `step_on=` gives or names.
"""

import contextlib
import gc
import inspect
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any
from unittest import mock
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from pytest_recbench import ticking
from pytest_recbench._compat import dispatch, torch_runtime
from pytest_recbench._compat.torchrec_internals import pipeline_is_training
from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.inspection import live_pipelines, pipeline_classes
from pytest_recbench.rank.instruments.call_sites import frames_of_step
from pytest_recbench.rank.loops.intercepting import intercepting

StepOn = str | Callable[..., object]
TICK = "pytest_recbench.tick"
NAME_THE_STEP = (
    'Name the function whose return ends a step, as in step_on="train_step", or call '
    f"{TICK}() there"
)
_MOST_UPDATES_IN_A_STEP = 200
_OPTIMIZER_STEP = Optimizer.profile_hook_step(lambda: None).__code__
"""The code of the wrapper that torch puts around every optimizer's `step` to call its hooks."""


@contextlib.contextmanager
def keeping_modes_in_effect() -> Iterator[None]:
    """Keep the counters' dispatch mode working when a step ends inside a block that resets it.

    A compiled function and `torch.inference_mode` save the thread's dispatch keys, and restore them
    on exit. That would undo entering or leaving the mode in between.
    """
    with contextlib.ExitStack() as patches:
        for guard in dispatch.KEY_GUARDS:
            patches.enter_context(
                mock.patch.object(guard, "__exit__", _restoring_keys(guard.__exit__))
            )
        yield


def _restoring_keys(original: Callable[..., object]) -> Callable[..., None]:
    def leave(*args: object) -> None:
        original(*args)
        for key in dispatch.MODE_KEYS:
            dispatch.set_key_included(key, dispatch.active_modes() > 0)

    torch_runtime.never_compile(leave.__code__)
    return leave


@dataclass(frozen=True)
class StepFunction:
    """A function whose return ends a step."""

    function: FunctionType
    owner: object = None
    """For a bound method, its object. Calls on other objects do not end a step."""

    def __post_init__(self) -> None:
        deferring = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        if self.function.__code__.co_flags & deferring:
            raise RecbenchError(
                f"step_on: {self.function.__qualname__} returns before its body has run. Name a "
                "plain function, or call pytest_recbench.tick() in it"
            )


def target_of(given: object) -> StepFunction:
    """Resolve a `step_on` module, partial, method or function to the function to intercept."""
    if isinstance(given, torch.nn.Module):
        return target_of(given.forward)
    if isinstance(given, partial):
        return target_of(given.func)
    if inspect.ismethod(given):
        return StepFunction(target_of(given.__func__).function, given.__self__)
    if isinstance(given, FunctionType):
        return StepFunction(given)
    raise RecbenchError(
        f"step_on takes a function or method written in Python, or its name, and not {given!r}"
    )


@contextlib.contextmanager
def looking_for(name: str, found: Callable[[StepFunction], None]) -> Iterator[None]:
    """Watch calls until the named function is first called, and pass it to `found`.

    It cannot be looked up in advance, since a script's functions do not exist before it runs.
    """
    parts = name.replace(":", ".").removesuffix("()").split(".")
    previous = sys.getprofile()

    def on_event(frame: FrameType, event: str, _: object) -> None:
        __tracebackhide__ = True
        if event == "call" and frame.f_code.co_name == parts[-1] and _is_named(frame, parts):
            sys.setprofile(previous)
            for function in _functions_with(frame.f_code):
                found(StepFunction(function))

    sys.setprofile(on_event)
    try:
        yield
    finally:
        if sys.getprofile() is on_event:
            sys.setprofile(previous)


def _is_named(frame: FrameType, parts: list[str]) -> bool:
    """Return whether the frame's function belongs to the modules and classes in a dotted name.

    Parts may be left out: `torch.optim.SGD.step` matches `torch.optim.sgd.SGD.step`.
    """
    code = frame.f_code
    module = frame.f_globals.get("__name__", "").split(".")
    if module == ["__main__"]:
        module += Path(code.co_filename).with_suffix("").parts
    paths = [module]
    if code.co_argcount:
        first = frame.f_locals.get(code.co_varnames[0])
        for owner in (first if isinstance(first, type) else type(first)).__mro__:
            if hasattr(owner, code.co_name):
                home = module if owner.__module__ == "__main__" else owner.__module__.split(".")
                paths.append([*home, *owner.__qualname__.split(".")])
    # `co_qualname`, which names the enclosing class or function, needs Python 3.11.
    paths.append([*module, *getattr(code, "co_qualname", "").split(".")[:-1]])
    # `in` uses up an iterator as it goes, so the parts must be found in their order.
    return any(all(part in rest for part in parts[:-1]) for rest in map(iter, paths))


def _functions_with(code: CodeType) -> list[FunctionType]:
    gc.unfreeze()  # Otherwise the search misses the objects that the launcher has preloaded.
    return [found for found in gc.get_referrers(code) if isinstance(found, FunctionType)]


class Boundaries:
    """A context manager that calls `at_boundary` at the end of each step.

    Several events could end a step: a pipeline's `progress`, each optimizer's `step`, or what
    `step_on` names. The first to occur twice is chosen, and kept. Once is not enough, since
    optimizers are often stepped during set-up, and since a `tick` may follow, which overrides them.
    """

    def __init__(self, step_on: StepOn | None, at_boundary: Callable[[], None]) -> None:
        self.label: str | None = None
        """The name of the chosen event, such as `SGD.step()`."""
        self.seen: Counter[Hashable] = Counter()
        """How often each event occurred until one was chosen."""
        self._step_on = step_on
        self._at_boundary = at_boundary
        self._chosen: Hashable = None
        self._home = (os.getpid(), threading.get_ident())
        self._hooks = contextlib.ExitStack()
        self._watched: set[FunctionType] = set()
        self._depth = 0
        self._optimizers: WeakKeyDictionary[Optimizer, tuple[str, int]] = WeakKeyDictionary()
        self._first_parameters: WeakKeyDictionary[Optimizer, ref[Any]] = WeakKeyDictionary()
        self._other_optimizer_steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        """How often each other optimizer has stepped since the last boundary."""
        self._evaluates_only: bool | None = None
        """Whether the loop has only evaluation pipelines. It is set when the first one runs."""

    def __enter__(self) -> "Boundaries":
        step_on = self._step_on
        # Within a compiled function, dynamo would otherwise compile the whole measurement.
        self._on_event = torch_runtime.disabled(self._note)
        self._hooks.enter_context(keeping_modes_in_effect())
        if step_on is None:
            self._on_optimizer_step = torch_runtime.disabled(self._after_optimizer)
            self._hooks.enter_context(register_optimizer_step_post_hook(self._on_optimizer_step))
            self._watch_scaler()
            self.watch_pipelines()
        elif step_on in (TICK, ticking.tick):
            pass
        elif isinstance(step_on, str):
            self._hooks.enter_context(looking_for(step_on, self._watch_target))
        else:
            self._watch_target(target_of(step_on))
        ticking.listeners.append(partial(self._on_event, TICK, f"{TICK}()"))
        return self

    def __exit__(self, *_: object) -> None:
        ticking.listeners.clear()
        self._hooks.close()

    def follow_fork(self) -> None:
        """Watch a forked child's steps instead of its parent's, unless an event has been chosen."""
        if self._chosen is None:
            self._home = (os.getpid(), threading.get_ident())
            self.seen.clear()

    def watch_pipelines(self) -> None:
        """Intercept `progress` in each pipeline class. Call it again when there may be new ones."""
        if self._step_on is not None or self._chosen is not None:
            return
        for kind in pipeline_classes():
            progress = vars(kind).get("progress")
            if isinstance(progress, FunctionType) and progress not in self._watched:
                self._watch(progress, "pipeline", self._pipeline_label)

    def _watch_scaler(self) -> None:
        """Treat `GradScaler.step` as its optimizer's step, which it skips after an overflow."""

        def after(_scaler: object, optimizer: Optimizer, *_: object, **__: object) -> None:
            __tracebackhide__ = True
            self._on_optimizer_step(optimizer)

        self._after_each_call(vars(torch.GradScaler)["step"], after)

    def _watch_target(self, target: StepFunction) -> None:
        label = f"{target.function.__qualname__.rpartition('<locals>.')[2]}()"
        self._watch(
            target.function,
            "step_on",
            lambda first: label if target.owner is None or first is target.owner else None,
        )

    def _watch(
        self, function: FunctionType, event_key: str, label_of: Callable[[Any], str | None]
    ) -> None:
        """Report each return of `function` as an event that may end a step.

        `label_of` gets the call's first argument, and returns the label, or None to ignore the
        call.
        """

        def after(first: object = None, /, *_: object, **__: object) -> None:
            __tracebackhide__ = True
            if label := label_of(first):
                self._on_event(event_key, label)

        self._watched.add(function)
        self._after_each_call(function, after)

    def _after_each_call(self, function: FunctionType, after: Callable[..., None]) -> None:
        """Call `after` with each call's arguments when it returns. Nested calls are ignored."""

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._depth or threading.get_ident() != self._home[1]:
                return original(*args, **kwargs)
            self._depth += 1
            try:
                result = original(*args, **kwargs)
            finally:
                self._depth -= 1
            after(*args, **kwargs)
            return result

        self._hooks.enter_context(intercepting(function, call))

    def _pipeline_label(self, pipeline: object) -> str | None:
        """Return the label of a `progress` call, or None if the call does not end a step.

        An evaluation pass ends no step of its own, unless the loop only evaluates.
        """
        if _evaluates(pipeline):
            if self._evaluates_only is None:
                self._evaluates_only = not self.seen and all(map(_evaluates, live_pipelines()))
            is_step = self._evaluates_only
        else:
            is_step = torch.is_grad_enabled() and pipeline_is_training(pipeline)
        return f"{type(pipeline).__name__}.progress()" if is_step else None

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        __tracebackhide__ = True
        if self._depth or dispatch.in_backward_pass():
            return
        groups = optimizer.param_groups
        first = next((parameter for group in groups for parameter in group["params"]), None)
        if first is not None and self._is_further_group(optimizer, first):
            return
        if (event_key := self._optimizers.get(optimizer)) is None:
            # A loop may make its optimizer anew for each epoch.
            event_key = self._optimizers[optimizer] = (type(optimizer).__name__, id(first))
            self.watch_pipelines()
        if self._chosen not in (None, event_key):
            self._check_choice(optimizer)
            return
        # Count only the outermost `step`: an optimizer may step others, or its base class.
        callers = [frame.f_code for frame in frames_of_step(inspect.currentframe())]
        if callers.count(_OPTIMIZER_STEP) <= 1:
            self._note(event_key, f"{type(optimizer).__name__}.step()")

    def _is_further_group(self, optimizer: Optimizer, first: object) -> bool:
        """Return whether this is one of ZeRO's per-group calls of `step`, other than the first."""
        known = self._first_parameters.get(optimizer)
        if known is None or known() is None:
            known = self._first_parameters[optimizer] = ref(first)
        return known() is not first

    def _check_choice(self, optimizer: Optimizer) -> None:
        """Raise if another optimizer keeps stepping while the chosen event does not recur.

        The choice was then wrong: for example, an optimizer that only ran in a learning-rate
        search.
        """
        self._other_optimizer_steps[optimizer] = self._other_optimizer_steps.get(optimizer, 0) + 1
        if (
            self._chosen != TICK
            and self._other_optimizer_steps[optimizer] == _MOST_UPDATES_IN_A_STEP
        ):
            raise RecbenchError(
                f"{self.label} was taken as the end of a step, and has not come again in "
                f"{_MOST_UPDATES_IN_A_STEP} steps of another {type(optimizer).__name__}. "
                f"{NAME_THE_STEP}"
            )

    def _note(self, event_key: Hashable, label: str) -> None:
        """Count an event that may end a step, and call `at_boundary` if it is the chosen one."""
        __tracebackhide__ = True
        # Ignore other threads and processes: a DataLoader's forked workers inherit these hooks.
        if (os.getpid(), threading.get_ident()) != self._home:
            return
        if self._chosen is None:
            if torch.utils.data.get_worker_info():
                return
            self.seen[event_key] += 1
            if event_key == TICK or (self.seen[event_key] > 1 and not _will_tick()):
                self._chosen, self.label = event_key, label
        if event_key == self._chosen:
            if self._other_optimizer_steps:
                self._other_optimizer_steps.clear()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise RecbenchError(
                    f"{self.label} is being captured in a CUDA graph, and so will end no further "
                    f'step. Call {TICK}() after each replay, and add step_on="{TICK}"'
                )
            self._at_boundary()
        elif event_key == TICK:
            raise RecbenchError(
                f"{TICK}() was first called after {self.label} had been taken as the end of a "
                f'step. To have it end every step, add step_on="{TICK}"'
            )


def _evaluates(pipeline: object) -> bool:
    return any(kind.__name__.startswith("EvalPipeline") for kind in type(pipeline).__mro__)


def _will_tick() -> bool:
    """Return whether a function on the loop's stack uses `tick`, perhaps only every few updates."""
    tick_or_package = (ticking.tick, sys.modules["pytest_recbench"])
    return any(
        "tick" in frame.f_code.co_names
        and any(value is one for value in frame.f_globals.values() for one in tick_or_package)
        for frame in frames_of_step(inspect.currentframe())
    )
