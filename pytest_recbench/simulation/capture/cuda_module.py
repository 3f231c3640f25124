"""`torch.cuda` as a simulated program sees it, while torch and TorchRec see that there is none."""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from pytest_recbench.simulation.hardware import Hardware

_SEE_THE_TRUTH = ("torch", "torchrec", "fbgemm_gpu", "triton", "pytest_recbench")
_SINCE = {"fp8": 9, "bf16": 8}
"""The compute capability that a GPU is given for having this type."""


class SimulatedCuda:
    """Answers lookups in `torch.cuda`, by who asks, for the rest of the process.

    Calls that would fail without a GPU work for everybody else. Only the program's own files are
    told that there are GPUs, since a library would go on to load their kernels.
    """

    def __init__(
        self, hardware: Hardware, synchronize: Callable[[], None], note: Callable[[str], None]
    ) -> None:
        self.is_told_of_gpus: Callable[[str], bool] = lambda file: False
        self._hardware = hardware
        self._found = {
            "is_available": lambda: True,
            "device_count": lambda: int(os.environ["LOCAL_WORLD_SIZE"]),
            "is_bf16_supported": lambda *_, **__: "bf16" in hardware.flops,
        }
        self._working = self._working_calls(synchronize, note)

    def install(self) -> None:
        def lookup(module: ModuleType, name: str) -> Any:
            if name in self._working or name in self._found:
                caller = inspect.currentframe().f_back  # type: ignore[union-attr]
                assert caller is not None
                if name in self._found and self.is_told_of_gpus(caller.f_code.co_filename):
                    return self._found[name]
                package = caller.f_globals.get("__name__", "").partition(".")[0]
                if name in self._working and package not in _SEE_THE_TRUTH:
                    return self._working[name]
            return ModuleType.__getattribute__(module, name)

        torch.cuda.__class__ = type("module", (ModuleType,), {"__getattribute__": lookup})

    def _working_calls(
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
        major = next((number for kind, number in _SINCE.items() if kind in self._hardware.flops), 7)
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
