"""Every operator passes through here on its way to the CPU's kernel, and becomes a launch.

It is hooked in as the fallback of a dispatch key that lies below every dispatch mode. So the
product's modes see each operator first, with the devices that the caller named.
"""

import contextlib
import sys
import threading
from functools import cache

import torch

from . import nccl
from .clock import MICROSECOND, clock
from .driver import process
from .memory import allocator, block_of, pin, place_on_device
from .streams import current_stream, launch, runtime, wait_until

_KEY_NAME = "Fake"
"""torch sets this key aside for an outside library, and does not use it."""
_KEY = torch._C._parse_dispatch_key(_KEY_NAME)
_KEYS = torch._C.DispatchKeySet(_KEY)
_CPU = torch.device("cpu")

# The GPU is about as slow as the CPU that does its work, so that budgets keep their meaning.
_ON_HOST = 5 * MICROSECOND
_SHORTEST_KERNEL = 10 * MICROSECOND
_BYTES_PER_NANOSECOND = 5
_FLOPS_PER_NANOSECOND = 50

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_NO_KERNEL = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "aten::set_", "aten::resize")
_libraries = []


class Direction(threading.local):
    """Only a tensor's Python methods can say that a copy is meant for the host.

    C++ takes every tensor for the CPU's, so what it derives from one on the GPU is on the GPU.
    """

    to_host = False
    to_device = False


direction = Direction()


@contextlib.contextmanager
def going(way):
    before = getattr(direction, way)
    setattr(direction, way, True)
    try:
        yield
    finally:
        setattr(direction, way, before)


def unseen():
    """Operators within this block go straight to the CPU."""
    return torch._C._ExcludeDispatchKeyGuard(_KEYS)


@contextlib.contextmanager
def unprofiled():
    """The profiler must not show the CPU's part, which a GPU's host never runs."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _dispatch(op, *args, **kwargs):
    """A GPU's operator runs no Python, so whatever counts Python's calls is paused."""
    counter = sys.getprofile()
    if not callable(counter):
        return _run(op, args, kwargs)
    sys.setprofile(None)
    try:
        return _run(op, args, kwargs)
    finally:
        sys.setprofile(counter)


def _run(op, args, kwargs):
    if _is_composite(op):  # which arrives whole only under `inference_mode`
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with unseen(), torch._C.DisableTorchFunction():
        inputs = tensors_in((*args, *kwargs.values()))
        if op.namespace == "c10d":
            return nccl.run(op, args, kwargs, inputs, _compute)
        if _is_for_device(inputs, kwargs.get("device")):
            return _run_on_device(op, args, kwargs, inputs)
        if kwargs.get("pin_memory"):
            return pin(op(*args, **kwargs | {"pin_memory": False}))
        return op(*args, **kwargs)


def _is_for_device(inputs, device):
    if device is not None and device.type != "cpu":
        return device.type == "cuda"
    if direction.to_device or any(map(block_of, inputs)):
        return True
    # The backward pass makes gradients from nothing, on what it takes to be their device.
    return bool(device and allocator.allocated and torch._C._current_graph_task_id() >= 0)


def _run_on_device(op, args, kwargs, inputs):
    process.check()
    name = op._schema.name
    if kwargs.get("device"):
        kwargs |= {"device": _CPU, **({"pin_memory": False} if "pin_memory" in kwargs else {})}
    if _is_view(op):
        clock.spend(_ON_HOST)
        return op(*args, **kwargs)
    result = _compute(op, args, kwargs, inputs, place=not direction.to_host)
    outputs = tensors_in([result])
    size = sum(tensor.nbytes for tensor in _touched(name, inputs) + outputs if not tensor.is_sparse)
    duration = _SHORTEST_KERNEL + size // _BYTES_PER_NANOSECOND
    if name.startswith(_NO_KERNEL):
        clock.spend(_ON_HOST)
    elif _is_copy(name, inputs, outputs):
        launch("Memcpy", duration, by="cudaMemcpyAsync", category="gpu_memcpy")
    else:
        if name in _PRODUCTS:
            allocator.need_workspace()
            duration += 2 * result.numel() * inputs[-1].shape[-2] // _FLOPS_PER_NANOSECOND
        launch(f"{name.partition('::')[2]}_kernel", duration)
    if _makes_the_host_wait(op, args, kwargs, inputs, result):
        wait_until(current_stream().until, "cudaStreamSynchronize")
    return result


def _compute(op, args, kwargs, inputs, place=True):
    if runtime.capture:
        runtime.capture.before(op, args, kwargs, inputs)
    try:
        with unprofiled() if clock.recording else contextlib.nullcontext():
            result = execute(op, args, kwargs)
    except IndexError:
        if op._schema.name.startswith(("aten::index", "aten::embedding")):
            process.fault = "device-side assert triggered"
            process.check()
        raise
    for tensor in tensors_in([result]) if place else []:
        place_on_device(tensor)
    if runtime.capture:
        runtime.capture.after(op, args, kwargs, result)
    return result


def execute(op, args, kwargs):
    return nccl.carry_out(op, *args, **kwargs) if op.namespace == "c10d" else op(*args, **kwargs)


def _touched(name, inputs):
    """A lookup reads only some of its table, and about as much as it writes."""
    return [] if "embedding" in name or "index" in name else inputs


def _is_copy(name, inputs, outputs):
    if name == "aten::_local_scalar_dense":
        return True
    if name not in ("aten::copy_", "aten::_to_copy", "aten::clone"):
        return False
    source, target = inputs[-1], outputs[0]
    crosses = direction.to_host or not block_of(source)
    return crosses or (source.dtype, source.stride()) == (target.dtype, target.stride())


def _makes_the_host_wait(op, args, kwargs, inputs, result):
    name = op._schema.name
    if name in ("aten::copy_", "aten::_to_copy"):
        asked_not_to = kwargs.get("non_blocking") or args[2:] == (True,)
        return (direction.to_host or direction.to_device) and not asked_not_to
    if name == "aten::index":
        return any(index.dtype == torch.bool for index in inputs[1:])
    if op.namespace == "aten" and torch.Tag.dynamic_output_shape in op.tags:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags


@cache
def _is_view(op):
    return op.is_view or torch.Tag.inplace_view in op.tags


@cache
def _is_composite(op):
    has = op.has_kernel_for_dispatch_key
    keys = torch._C.DispatchKey
    return op.namespace == "aten" and has(keys.CompositeImplicitAutograd) and not has(keys.CPU)


def _watch_this_thread():
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, True)


def install(torch):
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, aten])
    everything.fallback(_dispatch, _KEY_NAME)
    # Subclasses such as `nn.Parameter` are made from such a view, which Python must not have seen.
    for name in ("alias", "detach"):
        aten.impl(name, torch.library.fallthrough_kernel, _KEY_NAME)
    # Higher-order operators are dispatched in Python, which knows nothing of the fallback.
    plain_keys = torch._ops._compute_keyset
    torch._ops._compute_keyset = lambda *args: plain_keys(*args) - _KEYS
    _watch_this_thread()
    plain_start = threading.Thread._bootstrap_inner

    def start(thread):
        _watch_this_thread()
        plain_start(thread)

    threading.Thread._bootstrap_inner = start
