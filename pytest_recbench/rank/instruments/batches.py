"""How many batches a step trains on, as under gradient accumulation."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from statistics import fmean, median_low

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pytest_recbench._compat import dispatch
from pytest_recbench.rank.instruments.watching import tensors_in
from pytest_recbench.records.baselines import Batches


class BatchCounter:
    """Counts the calls of a step's first module that are each followed by a backward pass."""

    def __init__(self, backward_operators: Callable[[], int]) -> None:
        self._backward_operators = backward_operators
        self._thread = threading.get_ident()
        self._steps: list[list[int]] = []

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        first_module = None
        rows: dict[int, int] = {}  # by the backward operators that had run before the batch

        def before_forward(module: torch.nn.Module, args: tuple[object, ...]) -> None:
            nonlocal first_module
            is_ours = threading.get_ident() == self._thread and not dispatch.in_backward_pass()
            if not (is_ours and torch.is_grad_enabled()):
                return
            first_module, batch = first_module or id(module), self._backward_operators()
            if id(module) == first_module:
                rows.setdefault(batch, 0)
            if rows.get(batch) == 0:
                dense = (one for one in tensors_in(args) if one.dim() and not one.is_nested)
                rows[batch] = next((one.shape[0] for one in dense), 0)

        with register_module_forward_pre_hook(before_forward):
            yield
        self._steps.append([n or 1 for at, n in rows.items() if at < self._backward_operators()])

    def usual(self) -> Batches | None:
        """Return what the typical step has trained on, if anything."""
        if not (count := median_low(map(len, self._steps)) if self._steps else 0):
            return None
        return Batches(count=count, rows=fmean(sum(s) for s in self._steps if len(s) == count))
