"""NCCL: gloo moves the data, and a kernel stands for the time that this takes.

Each rank has a clock of its own, so no rank's kernel lasts longer because another rank is late.
"""

import os
import socket
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from .clock import MICROSECOND, clock
from .driver import process
from .memory import block_of
from .streams import Stream, current_stream, launch

_VERSION = 2 << 32 | 28 << 16
_ON_HOST = 100 * MICROSECOND
_LATENCY_PER_RANK = 500 * MICROSECOND
_BYTES_PER_NANOSECOND = 1
_IN_PLACE = ("allreduce_", "broadcast_", "reduce_", "barrier")
_MESSAGES = ("send", "recv_", "recv_any_source_")
_OTHER_INTERFACE = "127.0.0.2"
"""Stands for the machine's network, which a test must not listen on."""

_groups = set()
_streams = defaultdict(Stream)
_unawaited = {}
_listeners = []
_plain_wait = dist.Work.wait


def run(op, args, kwargs, tensors, compute):
    names = (argument.name for argument in op._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    group = dist.ProcessGroup.unbox(given["process_group"])
    if group.group_name not in _groups:
        return op(*args, **kwargs)
    process.check()
    clock.spend(_ON_HOST)
    name = op._schema.name.removeprefix("c10d::")
    result = compute(op, args, kwargs, tensors, place=False)
    stream = current_stream()
    if given.get("async_op", True) and name != "barrier":
        stream = _unawaited[group.group_name] = _streams[group.group_name]
        stream.wait_stream(current_stream())
    size = max((tensor.nbytes for tensor in tensors if block_of(tensor)), default=0)
    duration = _LATENCY_PER_RANK * group.size() + size // _BYTES_PER_NANOSECOND
    if group.size() > 1:
        launch(f"ncclDevKernel_{name.strip('_')}", duration, stream, by="cuLaunchKernelEx")
    elif name not in _IN_PLACE:
        launch("Memcpy", duration, stream, by="cudaMemcpyAsync", category="gpu_memcpy")
    if name == "barrier":
        stream.synchronize()
    return result


def is_message(op):
    return op._schema.name.removeprefix("c10d::") in _MESSAGES


def carry_out(op, *args, **kwargs):
    """A collective has ended when this returns. A message has not, as its peer may be sending."""
    if is_message(op):
        return op(*args, **kwargs)
    # gloo's threads let go of their tensors at no set time, which would move the peak of memory.
    copies = tree_map_only(torch.Tensor, torch.clone, args)
    result = op(*copies, **kwargs)
    _plain_wait(dist.Work.unbox(result[-1] if isinstance(result, tuple) else result))
    outputs = tree_leaves(args[0])
    for output, received in zip(outputs, tree_leaves(copies[0]), strict=True):
        output.data.copy_(received)
    done = torch.futures.Future()
    done.set_result(outputs)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _wait(work, *args, **kwargs):
    """The host goes on at once, and the current stream waits for every collective so far."""
    while _unawaited:
        current_stream().wait_stream(_unawaited.popitem()[1])
    return _plain_wait(work, *args, **kwargs)


def _listen():
    if not _listeners:
        address = "127.0.0.1" if os.environ.get("NCCL_SOCKET_IFNAME") == "lo" else _OTHER_INTERFACE
        _listeners.append(socket.create_server((address, 0)))


def install(torch):
    plain_new_group = distributed_c10d._new_process_group_helper
    plain_init = distributed_c10d.init_process_group

    def new_group(size, rank, members, backend, *args, **kwargs):
        if "nccl" not in backend:
            return plain_new_group(size, rank, members, backend, *args, **kwargs)
        group, store = plain_new_group(size, rank, members, dist.Backend("gloo"), *args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            distributed_c10d._world.pg_map[group] = (backend, store)
            _groups.add(group.group_name)
            _listen()
        return group, store

    def init(*args, device_id=None, **kwargs):
        if device_id is not None:
            torch.cuda.set_device(device_id)
        return plain_init(*args, **kwargs)

    distributed_c10d._new_process_group_helper = new_group
    dist.init_process_group = distributed_c10d.init_process_group = init
    dist.is_nccl_available = lambda: True
    dist.Work.wait = _wait
    dist.ProcessGroup._wait_for_pending_works = lambda group: None
    distributed_c10d.default_pg_nccl_timeout = distributed_c10d.default_pg_timeout
    torch._C._nccl_version = lambda: _VERSION
    torch._C._nccl_version_suffix = lambda: b""
