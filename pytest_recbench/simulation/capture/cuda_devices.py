"""Where a program names a CUDA device, a simulated rank uses the CPU that plays it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from pytest_recbench._compat.factories import (
    DeviceContext,
    allow_on_lazy_parameters,
    replace_factory,
)
from pytest_recbench.simulation.capture.placeholders import LARGE

_CPU = torch.device("cpu")
_FILLS = ("empty", "zeros", "ones", "full")
_SHAPED = (*_FILLS, "rand", "randn", "randint")
_FACTORIES = (
    *_SHAPED,
    *(f"{name}_like" for name in _SHAPED),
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
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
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


def install(note: Callable[[str], None]) -> None:
    """For the rest of the process.

    A `TorchFunctionMode` would take fewer patches, but is off in the backward pass and in threads.
    """
    for name in _FACTORIES:
        replace_factory(name, on_cpu(getattr(torch, name)))
    for name in (*_FILLS, "tensor"):
        setattr(torch.Tensor, f"new_{name}", on_cpu(getattr(torch.Tensor, f"new_{name}")))
    construct_on_cpu(DeviceContext, DeviceMesh)
    _patch_moves(note)
    _patch_mixed_precision()
    _patch_ddp()


def _patch_moves(note: Callable[[str], None]) -> None:
    def moved(tensor: Any, *_: Any, **__: Any) -> Any:
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if plain and tensor.untyped_storage().nbytes() - tensor.nbytes >= LARGE:
            note("a slice is moved to the GPU; all of the tensor that it is cut from counts there")
        return tensor

    def to(move: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(move)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if args and type(args[0]) is int:
                args = ("cuda", *args[1:])
            if any(_as_cpu(value) is not value for value in (*args, *kwargs.values())):
                moved(self)
            return move(self, *args, **kwargs)

        return call

    methods = {
        "to": to(on_cpu(torch.Tensor.to)),
        "cuda": moved,
        "pin_memory": lambda tensor, *_, **__: tensor,
        "record_stream": lambda *_: None,
    }
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)
    allow_on_lazy_parameters(torch.Tensor.to)
    torch.nn.Module.to = to(on_cpu(torch.nn.Module.to))  # type: ignore[method-assign]


def _patch_mixed_precision() -> None:
    """Without CUDA, torch would switch it off, and the step would be predicted in fp32."""
    construct, construct_scaler = torch.autocast.__init__, on_cpu(torch.amp.GradScaler.__init__)

    @functools.wraps(construct)
    def autocast(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type.startswith("cuda"):
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        construct(self, device_type, dtype, *args, **kwargs)

    @functools.wraps(construct_scaler)
    def scaler(self: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
        construct_scaler(self, device, *args, **kwargs)

    torch.autocast.__init__ = autocast  # type: ignore[method-assign]
    torch.amp.GradScaler.__init__ = scaler  # type: ignore[method-assign]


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
