"""NCCL: gloo moves the data, and a kernel stands for the time that this takes.

Each rank has a clock of its own, so no rank's kernel lasts longer because another rank is late.
"""

import os
import socket
import threading
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from .clock import MICROSECOND, MILLISECOND, clock
from .driver import process
from .memory import block_of
from .streams import Stream, current_stream, launch, runtime, wait_until

_VERSION = 2 << 32 | 28 << 16
_ON_HOST = 100 * MICROSECOND
_LATENCY_PER_RANK = 500 * MICROSECOND
_BYTES_PER_NANOSECOND = 1
_IN_PLACE = ("allreduce_", "broadcast_", "reduce_", "barrier")
_MESSAGES = ("send", "recv_", "recv_any_source_")
_OTHER_INTERFACE = "127.0.0.2"
"""Stands for the machine's network, which a test must not listen on."""
_WATCHDOG_SLEEP = 100 * MILLISECOND
_RECORD_BYTES = 900


class Watchdog:
    """Keeps a record of each collective until it wakes, and the tensors of an asynchronous one.

    Those are let go by `Work.wait`, or else by the first collective after it has woken.
    """

    def __init__(self):
        self.records, self.held, self.shelved = [], [], []
        self._wakes_at = 0

    def note(self, tensors):
        if clock.now >= self._wakes_at:
            self._wake()
        self.shelved.clear()
        self.records.append(bytes(_RECORD_BYTES))
        self.held += tensors

    def wait_for_pending_works(self):
        if self.records and os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1":
            threading.Event().wait()  # There is no watchdog then.
        if self.records:
            clock.spend(max(0, self._wakes_at - clock.now))
            self._wake()

    def _wake(self):
        self._wakes_at = clock.now + _WATCHDOG_SLEEP
        self.shelved += self.held
        self.records, self.held = [], []


_watchdogs = {}
_streams = defaultdict(Stream)
_unawaited = {}
_listeners = []
_plain_wait = dist.Work.wait


def run(op, args, kwargs, tensors, compute):
    names = (argument.name for argument in op._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    group = dist.ProcessGroup.unbox(given["process_group"])
    if group.group_name not in _watchdogs:
        return op(*args, **kwargs)
    process.check()
    clock.spend(_ON_HOST)
    name = op._schema.name.removeprefix("c10d::")
    result = compute(op, args, kwargs, tensors, place=False)
    stream = current_stream()
    is_asynchronous = given.get("async_op", True) and name != "barrier"
    if not runtime.capture:
        _watchdogs[group.group_name].note(tensors if is_asynchronous else [])
    if is_asynchronous:
        stream = _unawaited[group.group_name] = _streams[group.group_name]
        stream.wait_stream(current_stream())
    size = max((tensor.nbytes for tensor in tensors if block_of(tensor)), default=0)
    duration = _LATENCY_PER_RANK * group.size() + size // _BYTES_PER_NANOSECOND
    if group.size() > 1:
        launch(f"ncclDevKernel_{name.strip('_')}", duration, stream, by="cuLaunchKernelEx")
    elif name not in _IN_PLACE:
        launch("Memcpy", duration, stream, by="cudaMemcpyAsync", category="gpu_memcpy")
    if name == "barrier":
        wait_until(stream.until, "cudaStreamSynchronize")
    return result


def is_message(op):
    return op._schema.name.removeprefix("c10d::") in _MESSAGES


def carry_out(op, *args, **kwargs):
    """A collective has ended when this returns. A message has not, as its peer may be sending."""
    if is_message(op):
        return op(*args, **kwargs)
    # gloo's threads let go of their tensors at no set time, which would move the peak of memory.
    copies = _cloned(args)
    result = op(*copies, **kwargs)
    _plain_wait(dist.Work.unbox(result[-1] if isinstance(result, tuple) else result))
    outputs = _leaves(args[0])
    for output, received in zip(outputs, _leaves(copies[0]), strict=True):
        output.data.copy_(received)
    done = torch.futures.Future()
    done.set_result(outputs)
    work = torch._C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def _cloned(value):
    """torch's own functions for trees leave reference cycles, which would read as a leak."""
    if isinstance(value, list | tuple):
        return [_cloned(item) for item in value]
    return value.clone() if isinstance(value, torch.Tensor) else value


def _leaves(value):
    is_tree = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in _leaves(item)] if is_tree else [value]


def _wait(work, *args, **kwargs):
    """The host goes on at once, and the current stream waits for every collective so far."""
    for watchdog in _watchdogs.values():
        watchdog.held.clear()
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
            config = "cuda:nccl" if backend == "nccl" else backend
            distributed_c10d._world.pg_backend_config[group] = config
            _watchdogs[group.group_name] = Watchdog()
            _listen()
        return group, store

    def init(*args, device_id=None, **kwargs):
        if device_id is not None:
            torch.cuda.set_device(device_id)
        return plain_init(*args, **kwargs)

    def wait_for_pending_works(group):
        _watchdogs[group.group_name].wait_for_pending_works()

    distributed_c10d._new_process_group_helper = new_group
    dist.init_process_group = distributed_c10d.init_process_group = init
    dist.is_nccl_available = lambda: True
    dist.Work.wait = _wait
    dist.ProcessGroup._wait_for_pending_works = wait_for_pending_works
    distributed_c10d.default_pg_nccl_timeout = distributed_c10d.default_pg_timeout
    torch._C._nccl_version = lambda: _VERSION
    torch._C._nccl_version_suffix = lambda: b""
