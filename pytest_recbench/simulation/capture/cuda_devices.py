"""Where a program names a CUDA device, a simulated rank uses the CPU that plays it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from pytest_recbench._compat.factories import DeviceContext, replace_factory

_CPU = torch.device("cpu")
_FILLS = ("empty", "zeros", "ones", "full")
_FACTORIES = (
    *(name + like for name in (*_FILLS, "rand", "randn", "randint") for like in ("", "_like")),
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "empty_strided", "sparse_coo_tensor"),
    *("arange", "linspace", "logspace", "eye", "randperm", "normal"),
    *("tril_indices", "triu_indices"),
)


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with the CPU in place of each CUDA device among its arguments."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = _CPU
        named = {name: _as_cpu(value) for name, value in kwargs.items()}
        return function(*map(_as_cpu, args), **named)

    return call


def construct_on_cpu(*classes: type[Any]) -> None:
    for kind in classes:
        kind.__init__ = on_cpu(kind.__init__)


def _as_cpu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return _CPU
    return "cpu" if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value) else value


def install() -> None:
    """For the rest of the process.

    A `TorchFunctionMode` would take fewer patches, but is off in the backward pass and in threads.
    """
    for name in _FACTORIES:
        replace_factory(name, on_cpu(getattr(torch, name)))
    for name in (*_FILLS, "tensor"):
        setattr(torch.Tensor, f"new_{name}", on_cpu(getattr(torch.Tensor, f"new_{name}")))
    construct_on_cpu(DeviceContext, DeviceMesh, torch.amp.GradScaler)
    _patch_moves()
    _patch_autocast()
    _patch_ddp()


def _patch_moves() -> None:
    move = on_cpu(torch.Tensor.to)

    def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        by_index = args and type(args[0]) is int
        return move(tensor, *((_CPU, *args[1:]) if by_index else args), **kwargs)

    def stay(tensor: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return tensor

    for name, method in {"to": to, "cuda": stay, "pin_memory": stay}.items():
        setattr(torch.Tensor, name, method)


def _patch_autocast() -> None:
    """Without CUDA, torch would switch it off, and the step would be predicted in fp32."""
    construct = torch.autocast.__init__

    @functools.wraps(construct)
    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type.startswith("cuda"):
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        construct(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = autocast  # type: ignore[method-assign]


def _patch_ddp() -> None:
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def without_devices(
        self: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        __tracebackhide__ = True
        construct(self, module, None, None, *args, **kwargs)

    DistributedDataParallel.__init__ = without_devices  # type: ignore[method-assign]
