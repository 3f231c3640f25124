"""Running code that names CUDA on a simulated rank, which has only a CPU.

CUDA devices are replaced by the CPU. The user's program sees a working `torch.cuda`, while torch
and TorchRec still see that there is no GPU.
"""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from pytest_recbench._compat.dispatch import (
    DeviceContext,
    allow_on_lazy_parameters,
    replace_factory,
)
from pytest_recbench.simulation.capture.placeholders import LARGE
from pytest_recbench.simulation.hardware import Hardware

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
_UNPATCHED_PACKAGES = ("torch", "torchrec", "fbgemm_gpu", "triton", "pytest_recbench")
_CAPABILITY_BY_TYPE = {"fp8": 9, "bf16": 8}
"""The major compute capability reported for hardware that supports each type."""


def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that each CUDA device among its arguments is replaced by the CPU."""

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
    """Apply `on_cpu` to each class's constructor."""
    for kind in classes:
        kind.__init__ = on_cpu(kind.__init__)


def _as_cpu(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return _CPU
    return "cpu" if isinstance(value, str) and re.fullmatch(r"cuda(:\d+)?", value) else value


def install(note: Callable[[str], None]) -> None:
    """Patch torch to use the CPU wherever CUDA is named, for the rest of the process.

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
    """Make `to`, `cuda` and `pin_memory` leave tensors and modules on the CPU."""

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
    """Redirect CUDA autocast and `GradScaler` to the CPU, or torch would fall back to fp32."""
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


class SimulatedCuda:
    """Fakes the attributes of `torch.cuda`, depending on which code asks for them.

    Calls that would fail without a GPU are stubbed for all code outside `_UNPATCHED_PACKAGES`. Only
    the program's own files are told that there are GPUs, since a library would go on to load their
    kernels. The patch lasts for the rest of the process.
    """

    def __init__(
        self, hardware: Hardware, synchronize: Callable[[], None], note: Callable[[str], None]
    ) -> None:
        self.pretends_to_have_gpus: Callable[[str], bool] = lambda file: False
        self._hardware = hardware
        self._gpu_queries = {
            "is_available": lambda: True,
            "device_count": lambda: int(os.environ["LOCAL_WORLD_SIZE"]),
            "is_bf16_supported": lambda *_, **__: "bf16" in hardware.flops,
        }
        self._stubs = self._make_stubs(synchronize, note)

    def install(self) -> None:
        def lookup(module: ModuleType, name: str) -> Any:
            if name in self._stubs or name in self._gpu_queries:
                caller = inspect.currentframe().f_back  # type: ignore[union-attr]
                assert caller is not None
                if name in self._gpu_queries and self.pretends_to_have_gpus(
                    caller.f_code.co_filename
                ):
                    return self._gpu_queries[name]
                package = caller.f_globals.get("__name__", "").partition(".")[0]
                if name in self._stubs and package not in _UNPATCHED_PACKAGES:
                    return self._stubs[name]
            return ModuleType.__getattribute__(module, name)

        torch.cuda.__class__ = type("module", (ModuleType,), {"__getattribute__": lookup})

    def _make_stubs(
        self, synchronize: Callable[[], None], note: Callable[[str], None]
    ) -> dict[str, Any]:
        class Event:
            def __init__(self, *_: Any, **__: Any) -> None:
                pass

            record = wait = _nothing

            def synchronize(self) -> None:
                synchronize()

            def query(self) -> bool:
                return True

            def elapsed_time(self, _: Any) -> float:
                return 1.0  # Programs divide by it.

        class Stream(Event):
            wait_stream = wait_event = _nothing

            def record_event(self, event: Event | None = None) -> Event:
                return event or Event()

            def __enter__(self) -> "Stream":
                note("the program's own CUDA streams are simulated as one, without their overlap")
                return self

            __exit__ = _nothing

        name, memory = self._hardware.name, self._hardware.memory
        major = next(
            (
                number
                for kind, number in _CAPABILITY_BY_TYPE.items()
                if kind in self._hardware.flops
            ),
            7,
        )
        return {
            "Event": Event,
            "Stream": Stream,
            "stream": lambda stream: stream or _no_context(),
            "current_stream": Stream,
            "default_stream": Stream,
            "synchronize": lambda *_, **__: synchronize(),
            "set_device": _nothing,
            "device": _no_context,
            "current_device": lambda: int(os.environ["LOCAL_RANK"]),
            "get_device_name": lambda *_, **__: name,
            "get_device_properties": lambda *_, **__: SimpleNamespace(
                name=name, total_memory=memory, major=major, minor=0
            ),
            "get_device_capability": lambda *_, **__: (major, 0),
            "mem_get_info": lambda *_, **__: (memory, memory),
            "get_rng_state": lambda *_, **__: torch.get_rng_state(),
            "reset_peak_memory_stats": _nothing,
            "nvtx": SimpleNamespace(
                range=_no_context, range_push=_nothing, range_pop=_nothing, mark=_nothing
            ),
        }


def _nothing(*_: Any, **__: Any) -> None:
    pass


@contextlib.contextmanager
def _no_context(*_: Any, **__: Any) -> Iterator[None]:
    yield
