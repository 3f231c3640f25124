"""Hooks that observe a step's operators, host reads and waits without changing how it runs."""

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
    """A dispatch mode that passes each operator of the step to a subclass's `run_operator`."""

    sees_setup = False
    """Whether the operators of the step's `setup=` are passed on too."""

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
        """Return whether the caller is on the step's thread, or in a backward pass."""
        # Communication threads inherit the mode too, and the timing of their operators is a race.
        return threading.get_ident() == self._thread or dispatch.in_backward_pass()

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def by_name(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return an operator's arguments, keyed by their names in its schema."""
    names = (argument.name for argument in dispatch.schema_of(func).arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors in an operator's arguments or results, however they are nested."""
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
    """Report calls of the tensor methods `tolist`, `numpy` and those named in `also` to `seen`.

    They are patched because on CPU they never reach the dispatcher.
    """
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
            if name not in vars(torch.Tensor):  # inherited, and so not patched yet
                patches.enter_context(mock.patch.object(torch.Tensor, name, watched(name)))
        yield


@contextlib.contextmanager
def watching_synchronizations(seen: Callable[[str], None]) -> Iterator[None]:
    """Report the step's waits for a GPU, stream or event to `seen`. No dispatch mode sees them."""
    thread = threading.get_ident()

    def watched(plain: Callable[..., object], label: str) -> Callable[..., object]:
        def wait(*args: Any, **kwargs: Any) -> object:
            is_steps_own_work = threading.get_ident() == thread or dispatch.in_backward_pass()
            if is_steps_own_work and not StepWithSetup.in_setup:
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
    """Report calls of `Work.wait` to `seen`, and run each inside the context `around()`.

    It is patched because it is not an operator. Waits in C++, such as DDP's, are not seen.
    """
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
    """The size of this rank's input, or for `recv` of its receive buffer."""


def as_collective(operator: Any, args: tuple[Any, ...]) -> Collective | None:
    """Return the kind and size of this operator call, or None if it does not communicate."""
    if (kind := kind_of(dispatch.operator_name(operator))) is None:
        return None
    payload = [
        value
        for argument, value in zip(dispatch.schema_of(operator).arguments, args, strict=False)
        if not argument.name.startswith("out") and kind != "barrier"
    ]
    tensors = tensors_in(payload)
    return Collective(kind, sum(tensor.numel() * tensor.element_size() for tensor in tensors))
