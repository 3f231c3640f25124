"""CUDA graphs: a list of operators to run again, and of kernels to queue with one launch."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from . import nccl, streams
from .memory import allocator, block_of, graphs, storage_of
from .operators import execute, tensors_in, unprofiled, unseen
from .streams import runtime


class PoolTensor:
    """A tensor in the graph's private pool, which the allocator may already count as free."""

    def __init__(self, tensor):
        storage = storage_of(tensor)
        self._storage, self._bytes = weakref.ref(storage), storage.nbytes()
        self._address, self._dtype = storage.block.address, tensor.dtype
        self._layout = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, pool):
        if self._address not in pool:
            alive = self._storage()
            pool[self._address] = torch.UntypedStorage(self._bytes) if alive is None else alive
        return torch.empty(0, dtype=self._dtype).set_(pool[self._address], *self._layout)


class Capture:
    """Operators do run while they are captured, for their results' shapes, and are then undone."""

    def __init__(self):
        self.id = next(allocator.addresses)
        self.kernels, self.operators = [], []
        self._overwritten = {}

    def _is_own(self, tensor):
        block = block_of(tensor)
        return block is not None and block.capture is self

    def before(self, op, args, kwargs, inputs):
        if op._schema.is_mutable or op.namespace != "aten":
            for storage in (storage_of(tensor) for tensor in inputs if not self._is_own(tensor)):
                if storage._cdata not in self._overwritten:
                    self._overwritten[storage._cdata] = (storage, storage.clone())

    def after(self, op, args, kwargs, result):
        def keep(tensor):
            return PoolTensor(tensor) if self._is_own(tensor) else tensor.detach()

        kept = tree_map_only(torch.Tensor, keep, (args, kwargs, tensors_in([result])))
        self.operators.append((op, *kept))

    def undo(self):
        while self._overwritten:
            storage, contents = self._overwritten.popitem()[1]
            storage.copy_(contents)

    def run(self):
        pool, messages = {}, []
        for op, *kept in self.operators:
            args, kwargs, targets = tree_map_only(PoolTensor, lambda t: t.tensor(pool), kept)
            result = execute(op, args, kwargs)
            if nccl.is_message(op):
                messages.append(torch.distributed.Work.unbox(result))
            elif op.namespace != "c10d":
                for target, value in zip(targets, tensors_in([result]), strict=True):
                    if target.data_ptr() != value.data_ptr():
                        target.copy_(value)
        for message in messages:
            message.wait()


@contextlib.contextmanager
def _on_the_cpu_alone():
    with unseen(), unprofiled(), torch.no_grad(), _disable_current_modes():
        yield


class CUDAGraph:
    def __init__(self):
        self.capture = None

    def capture_begin(self, pool=None, **options):
        self._queued = {each: each.until for each in streams.every_stream()}
        for each in self._queued:
            each.until = 0
        runtime.capture = Capture()
        graphs.add(runtime.capture.id)

    def capture_end(self):
        self.capture, runtime.capture = runtime.capture, None
        for each in streams.every_stream():
            each.until = self._queued.get(each, 0)
        with _on_the_cpu_alone():
            self.capture.undo()

    def replay(self):
        if self.capture is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        streams.launch_graph(self.capture.kernels)
        with _on_the_cpu_alone():
            self.capture.run()

    def reset(self):
        if self.capture:
            self.capture.operators.clear()
            graphs.discard(self.capture.id)
        self.capture = None

    __del__ = reset


def keep_ddps_stream():
    """DDP keeps its gradient nodes, which stay on the stream that was current when it was built."""
    ddp = torch.nn.parallel.DistributedDataParallel
    plain = ddp._ddp_init_helper

    def build(self, parameters, *args, **kwargs):
        stream = streams.current_stream()

        def check(parameter):
            if runtime.capture and stream is not streams.current_stream():
                raise RuntimeError("an autograd node has a stale stream, which is not capturing")

        parameters[0].register_post_accumulate_grad_hook(check)
        return plain(self, parameters, *args, **kwargs)

    ddp._ddp_init_helper = build
