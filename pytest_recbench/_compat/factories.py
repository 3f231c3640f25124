"""Private parts of torch that know its tensor factories by their identity."""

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
    _builtins._register_builtin(replacement, f"aten::{name}")  # type: ignore[no-untyped-call]
    setattr(torch, name, replacement)
