"""Private parts of torch that know its factories and methods by their identity."""

from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils import _device

DeviceContext = _device.DeviceContext
"""Behind `torch.set_default_device` and `with torch.device(...)`."""


def replace_factory(name: str, replacement: Callable[..., Any]) -> None:
    """Set `torch.NAME`, in a way that default devices and TorchScript survive."""
    _device._device_constructors()  # It remembers the functions that it finds at its first call.
    _builtins._register_builtin(replacement, f"aten::{name}")
    setattr(torch, name, replacement)


def allow_on_lazy_parameters(method: Callable[..., Any]) -> None:
    """A parameter that has no shape yet refuses every method but those in a list."""
    mixin: Any = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    mixin._allowed_methods.append(method)
