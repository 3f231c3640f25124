"""`torch.cuda`, put together from the other parts. A process uses one GPU.

For memory, graphs and synchronizing, torch's own Python runs, over replacements in `torch._C`.
"""

import contextlib
from types import SimpleNamespace

import torch

from . import driver, graphs, streams
from .clock import SECOND, clock
from .driver import process
from .memory import allocator

_state = SimpleNamespace(device=0)


def _init():
    process.check()
    if not torch.cuda._initialized:
        torch.cuda._initialized = True
        clock.take_over()


def _is_available():
    process.touch()
    return True


def _index(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return _state.device if device is None else device


def _set_device(device):
    _init()
    if _index(device) >= driver.gpu_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    _state.device = _index(device)


def _properties(device=None):
    major, minor = driver.CAPABILITY
    return SimpleNamespace(
        name=driver.NAME,
        uuid=driver.uuid(_index(device)),
        total_memory=driver.MEMORY,
        multi_processor_count=driver.MULTIPROCESSORS,
        major=major,
        minor=minor,
    )


def _starting(function):
    def started(*args, **kwargs):
        _init()
        return function(*args, **kwargs)

    return started


def _spin(cycles):
    streams.launch("spin_kernel", cycles * SECOND // driver.HERTZ)


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    """Whatever device is asked for, the numbers are drawn on the CPU."""

    def __new__(cls, device=None):
        return torch._C.Generator()


def install(torch):
    torch.Generator = Generator
    start_cuda = {
        "current_device": lambda: _state.device,
        "get_device_properties": _properties,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        # Random numbers come from the CPU's generator, whose state torch keeps anyway.
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: None,
    }
    others = {
        "init": _init,
        "_lazy_init": _init,
        "is_available": _is_available,
        "_is_in_bad_fork": process.is_bad_fork,
        "device_count": driver.gpu_count,
        "set_device": _set_device,
        "device": contextlib.nullcontext,
        "manual_seed": lambda seed: None,
        "manual_seed_all": lambda seed: None,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.StreamContext,
        "StreamContext": streams.StreamContext,
        "CUDAGraph": graphs.CUDAGraph,
        "is_current_stream_capturing": lambda: streams.runtime.capture is not None,
    }
    below = {
        "_cuda_synchronize": streams.synchronize,
        "_cuda_sleep": _starting(_spin),
        "_cuda_memoryStats": allocator.statistics,
        "_cuda_memorySnapshot": allocator.snapshot,
        "_cuda_resetPeakMemoryStats": allocator.reset_peak,
        "_cuda_setMemoryFraction": allocator.set_fraction,
        "_cuda_emptyCache": allocator.empty_cache,
        "_host_emptyCache": lambda: None,
        "_cuda_clearCublasWorkspaces": allocator.workspaces.clear,
    }
    vars(torch._C).update(below)
    vars(torch.cuda).update({name: _starting(f) for name, f in start_cuda.items()} | others)
    vars(torch.cuda.streams).update(Stream=streams.Stream, Event=streams.Event)
    torch.cuda.memory._lazy_init = _init
    graphs.keep_ddps_stream()
