"""A step as a CUDA graph."""

import math

import torch

from pytest_recbench._compat.distributed import collectives_issued
from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.instruments.steps import Step, without_waiting
from pytest_recbench.rank.world import World

_WARM_UP_STEPS = 11
"""What torch asks for before capturing a backward pass under DistributedDataParallel."""


class GraphStep:
    """One graph holds a whole cycle of steps, and is launched by the last step of each.

    The whole test runs on the stream of the capture, since DDP's gradient nodes stay on the stream
    on which it was built.
    """

    def __init__(self, step: Step, cycle: int, world: World) -> None:
        __tracebackhide__ = True
        blocking = without_waiting(step)
        work = blocking or step
        device = self._device = world.device
        self._waits = blocking is not None
        self.enqueue = self._advance if self._waits else None
        """The step without its wait for the device, if it has one."""
        self._cycle, self._position = cycle, 0
        self._graph = torch.cuda.CUDAGraph()
        issued = collectives_issued(world.group)
        for _ in range(math.ceil(_WARM_UP_STEPS / cycle) * cycle):
            work()
        # After a capture, NCCL adds an event to every call on that communicator.
        world.reusable &= collectives_issued(world.group) == issued
        device.synchronize()
        world.barrier()
        stream = torch.cuda.current_stream()
        try:
            # Thread-local, since NCCL's watchdog asks about earlier work meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                for _ in range(cycle):
                    work()
        except RuntimeError as error:
            cause = str(error.__context__ or error).partition("\n")[0]
            raise RecbenchError(
                f"cuda_graph cannot capture this step: {cause}. A graph cannot read a value on "
                "the host, synchronize, leave work under way at the end of a cycle, or use a DDP "
                "model that was built for an earlier test without cuda_graph"
            ) from error

    def _advance(self) -> None:
        self._position = (self._position + 1) % self._cycle
        if not self._position:
            self._graph.replay()

    def __call__(self) -> None:
        self._advance()
        if self._waits and not self._position:
            self._device.synchronize()

    def close(self) -> None:
        """NCCL cannot destroy a communicator while a graph that uses it lives."""
        self._device.synchronize()
        self._graph.reset()
