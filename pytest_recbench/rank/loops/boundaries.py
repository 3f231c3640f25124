"""Finding where the steps of a loop end.

Keeping the counters' dispatch mode at work when a step ends within a block that resets it.

A compiled function and `torch.inference_mode` save the thread's dispatch keys, and put them back
when they end. If the mode was entered or left in between, that would undo it.

The function that `step_on=` gives or names.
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
"""What torch wraps around every optimizer's `step`, and calls the hooks from."""


@contextlib.contextmanager
def keeping_modes_in_effect() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for guard in dispatch.KEY_GUARDS:
            patches.enter_context(
                mock.patch.object(guard, "__exit__", _restoring_keys(guard.__exit__))
            )
        yield


def _restoring_keys(plain: Callable[..., object]) -> Callable[..., None]:
    def leave(*args: object) -> None:
        plain(*args)
        for key in dispatch.MODE_KEYS:
            dispatch.set_key_included(key, dispatch.active_modes() > 0)

    torch_runtime.never_compile(leave.__code__)
    return leave


@dataclass(frozen=True)
class StepFunction:
    """A function whose return ends a step."""

    function: FunctionType
    owner: object = None
    """If it is one object's method that does, that object."""

    def __post_init__(self) -> None:
        deferring = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        if self.function.__code__.co_flags & deferring:
            raise RecbenchError(
                f"step_on: {self.function.__qualname__} returns before its body has run. Name a "
                "plain function, or call pytest_recbench.tick() in it"
            )


def target_of(given: object) -> StepFunction:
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
    """Watch calls until that function has its first. A script's own do not exist before it runs."""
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
    """Parts may be left out: `torch.optim.SGD.step` is `torch.optim.sgd.SGD.step`."""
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
    # Only from Python 3.11 does code know the class or function that it lies within.
    paths.append([*module, *getattr(code, "co_qualname", "").split(".")[:-1]])
    # `in` uses up an iterator as it goes, so the parts must be found in their order.
    return any(all(part in rest for part in parts[:-1]) for rest in map(iter, paths))


def _functions_with(code: CodeType) -> list[FunctionType]:
    gc.unfreeze()  # What the launcher imported beforehand is otherwise hidden from the search.
    return [found for found in gc.get_referrers(code) if isinstance(found, FunctionType)]


class Boundaries:
    """While it is entered, this calls `at_boundary` at the end of each step.

    Several things could end a step: a pipeline's `progress`, each optimizer, or what `step_on`
    names. The first to happen twice is chosen, and kept. Once is not enough, since optimizers are
    often stepped while they are set up, and since a `tick` may yet follow, which overrides them.
    """

    def __init__(self, step_on: StepOn | None, at_boundary: Callable[[], None]) -> None:
        self.label: str | None = None
        """Says what was chosen."""
        self.seen: Counter[Hashable] = Counter()
        """How often each candidate has happened until then."""
        self._step_on = step_on
        self._at_boundary = at_boundary
        self._chosen: Hashable = None
        self._home = (os.getpid(), threading.get_ident())
        self._hooks = contextlib.ExitStack()
        self._watched: set[FunctionType] = set()
        self._depth = 0
        self._optimizers: WeakKeyDictionary[Optimizer, tuple[str, int]] = WeakKeyDictionary()
        self._first_parameters: WeakKeyDictionary[Optimizer, ref[Any]] = WeakKeyDictionary()
        self._passed_over: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        """How often each other optimizer has stepped since the last boundary."""
        self._evaluates_only: bool | None = None
        """Whether the loop has evaluation pipelines alone. The first to make progress decides."""

    def __enter__(self) -> "Boundaries":
        step_on = self._step_on
        # Within a compiled function, dynamo would otherwise compile the whole measurement.
        self._happened = torch_runtime.disabled(self._note)
        self._hooks.enter_context(keeping_modes_in_effect())
        if step_on is None:
            self._stepped = torch_runtime.disabled(self._after_optimizer)
            self._hooks.enter_context(register_optimizer_step_post_hook(self._stepped))
            self._watch_scaler()
            self.watch_pipelines()
        elif step_on in (TICK, ticking.tick):
            pass
        elif isinstance(step_on, str):
            self._hooks.enter_context(looking_for(step_on, self._watch_target))
        else:
            self._watch_target(target_of(step_on))
        ticking.listeners.append(partial(self._happened, TICK, f"{TICK}()"))
        return self

    def __exit__(self, *_: object) -> None:
        ticking.listeners.clear()
        self._hooks.close()

    def follow_fork(self) -> None:
        """In a new fork of a process that has taken no step, watch for this one's."""
        if self._chosen is None:
            self._home = (os.getpid(), threading.get_ident())
            self.seen.clear()

    def watch_pipelines(self) -> None:
        """Called again whenever the loop may have imported or defined another class of them."""
        if self._step_on is not None or self._chosen is not None:
            return
        for kind in pipeline_classes():
            progress = vars(kind).get("progress")
            if isinstance(progress, FunctionType) and progress not in self._watched:
                self._watch(progress, "pipeline", self._pipeline_label)

    def _watch_scaler(self) -> None:
        """Take a `GradScaler`'s step for its optimizer's, which it skips after an overflow."""

        def after(_scaler: object, optimizer: Optimizer, *_: object, **__: object) -> None:
            __tracebackhide__ = True
            self._stepped(optimizer)

        self._after_each_call(vars(torch.GradScaler)["step"], after)

    def _watch_target(self, target: StepFunction) -> None:
        label = f"{target.function.__qualname__.rpartition('<locals>.')[2]}()"
        self._watch(
            target.function,
            "step_on",
            lambda first: label if target.owner is None or first is target.owner else None,
        )

    def _watch(
        self, function: FunctionType, candidate: str, label_of: Callable[[Any], str | None]
    ) -> None:
        """`label_of` gets a call's first argument, and returns None if that call is no step."""

        def after(first: object = None, /, *_: object, **__: object) -> None:
            __tracebackhide__ = True
            if label := label_of(first):
                self._happened(candidate, label)

        self._watched.add(function)
        self._after_each_call(function, after)

    def _after_each_call(self, function: FunctionType, after: Callable[..., None]) -> None:
        """Pass each call's arguments to `after` when it returns. Nothing within it ends a step."""

        def call(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._depth or threading.get_ident() != self._home[1]:
                return plain(*args, **kwargs)
            self._depth += 1
            try:
                result = plain(*args, **kwargs)
            finally:
                self._depth -= 1
            after(*args, **kwargs)
            return result

        self._hooks.enter_context(intercepting(function, call))

    def _pipeline_label(self, pipeline: object) -> str | None:
        """An evaluation pass is part of the step that it follows, unless the loop does no more."""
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
        if (candidate := self._optimizers.get(optimizer)) is None:
            # A loop may make its optimizer anew for each epoch.
            candidate = self._optimizers[optimizer] = (type(optimizer).__name__, id(first))
            self.watch_pipelines()
        if self._chosen not in (None, candidate):
            self._check_choice(optimizer)
            return
        # One optimizer may step others, or its base class.
        callers = [frame.f_code for frame in frames_of_step(inspect.currentframe())]
        if callers.count(_OPTIMIZER_STEP) <= 1:
            self._note(candidate, f"{type(optimizer).__name__}.step()")

    def _is_further_group(self, optimizer: Optimizer, first: object) -> bool:
        """Tell whether this is a later one of the calls that ZeRO makes, one for each group."""
        known = self._first_parameters.get(optimizer)
        if known is None or known() is None:
            known = self._first_parameters[optimizer] = ref(first)
        return known() is not first

    def _check_choice(self, optimizer: Optimizer) -> None:
        """One that ran only at first, as in a search for the learning rate, was the wrong one."""
        self._passed_over[optimizer] = self._passed_over.get(optimizer, 0) + 1
        if self._chosen != TICK and self._passed_over[optimizer] == _MOST_UPDATES_IN_A_STEP:
            raise RecbenchError(
                f"{self.label} was taken as the end of a step, and has not come again in "
                f"{_MOST_UPDATES_IN_A_STEP} steps of another {type(optimizer).__name__}. "
                f"{NAME_THE_STEP}"
            )

    def _note(self, candidate: Hashable, label: str) -> None:
        __tracebackhide__ = True
        # A loader's workers are forks, with all of these hooks.
        if (os.getpid(), threading.get_ident()) != self._home:
            return
        if self._chosen is None:
            if torch.utils.data.get_worker_info():
                return
            self.seen[candidate] += 1
            if candidate == TICK or (self.seen[candidate] > 1 and not _will_tick()):
                self._chosen, self.label = candidate, label
        if candidate == self._chosen:
            if self._passed_over:
                self._passed_over.clear()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise RecbenchError(
                    f"{self.label} is being captured in a CUDA graph, and so will end no further "
                    f'step. Call {TICK}() after each replay, and add step_on="{TICK}"'
                )
            self._at_boundary()
        elif candidate == TICK:
            raise RecbenchError(
                f"{TICK}() was first called after {self.label} had been taken as the end of a "
                f'step. To have it end every step, add step_on="{TICK}"'
            )


def _evaluates(pipeline: object) -> bool:
    return any(kind.__name__.startswith("EvalPipeline") for kind in type(pipeline).__mro__)


def _will_tick() -> bool:
    """Whether a function that the loop is in names `tick`, and may call it every few updates."""
    ours = (ticking.tick, sys.modules["pytest_recbench"])
    return any(
        "tick" in frame.f_code.co_names
        and any(value is one for value in frame.f_globals.values() for one in ours)
        for frame in frames_of_step(inspect.currentframe())
    )
