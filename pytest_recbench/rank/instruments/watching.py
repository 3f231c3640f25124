"""Seeing a step's operators without changing how it runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from pytest_recbench._compat import dispatch
from pytest_recbench._compat.torch_runtime import cuda_waits
from pytest_recbench.rank.instruments.base import StepWithSetup
from pytest_recbench.records.traces import kind_of


class StepWatcher(dispatch.DispatchMode):
    """While it is entered, each operator of the step goes through a subclass's `run_operator`."""

    sees_setup = False
    """Whether those of the step's `setup=` do too."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            isinstance(func, dispatch.Operator)
            and self.is_steps_own_work()
            and (self.sees_setup or not StepWithSetup.in_setup)
        ):
            return self.run_operator(func, args, kwargs)
        return func(*args, **kwargs)

    def is_steps_own_work(self) -> bool:
        # Communication threads inherit the mode too, and what they do when is a race.
        return threading.get_ident() == self._thread or dispatch.in_backward_pass()

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments, as its schema calls them."""
    names = (argument.name for argument in dispatch.schema_of(func).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or results, however they are nested."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if not isinstance(tree, list | tuple | dict):
        return []
    branches = tree.values() if isinstance(tree, dict) else tree
    return [tensor for branch in branches for tensor in tensors_in(branch)]


@contextlib.contextmanager
def watching_host_reads(
    seen: Callable[[str, torch.Tensor], None], also: Sequence[str] = ()
) -> Iterator[None]:
    """Report calls of `tolist`, `numpy` and `also`, which on CPU never reach the dispatcher."""
    thread = threading.get_ident()

    def watched(name: str) -> Any:
        method = getattr(torch.Tensor, name)

        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and not StepWithSetup.in_setup:
                seen(name, tensor)
            return method(tensor, *args, **kwargs)

        return read

    with contextlib.ExitStack() as patches:
        for name in ("tolist", "numpy", *also):
            if name not in vars(torch.Tensor):  # or else it has been patched already
                patches.enter_context(mock.patch.object(torch.Tensor, name, watched(name)))
        yield


@contextlib.contextmanager
def watching_synchronizations(seen: Callable[[str], None]) -> Iterator[None]:
    """Report the step's waits for a GPU, a stream or an event, which are no operators."""
    thread = threading.get_ident()

    def watched(plain: Callable[..., object], label: str) -> Callable[..., object]:
        def wait(*args: Any, **kwargs: Any) -> object:
            is_own = threading.get_ident() == thread or dispatch.in_backward_pass()
            if is_own and not StepWithSetup.in_setup:
                seen(label)
            return plain(*args, **kwargs)

        return wait

    with contextlib.ExitStack() as patches:
        for owner, name, label in cuda_waits():
            patches.enter_context(
                mock.patch.object(owner, name, watched(getattr(owner, name), label))
            )
        yield


def watching_waits(
    seen: Callable[[dist.Work], None],
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> contextlib.AbstractContextManager[object]:
    """Report calls of `Work.wait`, which is no operator. Waits in C++, as DDP's, stay unseen."""
    plain_wait = dist.Work.wait

    def wait(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        with around():
            seen(work)
            return plain_wait(work, *args, **kwargs)

    return mock.patch.object(dist.Work, "wait", wait)


@dataclass(frozen=True)
class Collective:
    """One call of a communication operator, as it is counted."""

    kind: str
    bytes: int
    """What this rank hands in; for `recv`, what it makes room for."""


def as_collective(operator: Any, args: tuple[Any, ...]) -> Collective | None:
    if (kind := kind_of(dispatch.operator_name(operator))) is None:
        return None
    payload = [
        value
        for argument, value in zip(dispatch.schema_of(operator).arguments, args, strict=False)
        if not argument.name.startswith("out") and kind != "barrier"
    ]
    tensors = tensors_in(payload)
    return Collective(kind, sum(tensor.numel() * tensor.element_size() for tensor in tensors))
