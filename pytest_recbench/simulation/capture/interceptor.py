"""The dispatch mode that intercepts every operator of a simulated rank."""

import contextlib
import gc
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pytest_recbench._compat import dispatch, names
from pytest_recbench.diagnosis.traces import OTHER, phase_of
from pytest_recbench.rank.instruments.base import StepWithSetup
from pytest_recbench.rank.instruments.watching import (
    StepWatcher,
    as_collective,
    tensors_in,
    watching_host_reads,
    watching_waits,
)
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.traces import kind_of
from pytest_recbench.simulation.capture import placeholders
from pytest_recbench.simulation.capture.branches import BranchGuard
from pytest_recbench.simulation.capture.journal import Journal, describe
from pytest_recbench.simulation.capture.peers import Peers, SimulatedCollective, finished
from pytest_recbench.simulation.graph import MAIN_STREAM, Node, RankGraph

# Profiler labels of work that TorchRec's pipelines would run on a separate CUDA stream.
_STREAMS = {"input distribution": r"## (start|wait)_sparse_data_dist"}
_ID_EXCHANGE_LABEL = r"## all2all_data:kjt (values|weights)"


class Interceptor(StepWatcher):
    """Sees every operator of a simulated rank, and decides how much of it really runs.

    `SimulatedWorld` enters it before the first test and never leaves it, so that building a model
    allocates placeholders too. Collectives are answered by `Peers`, and other operators go through
    `placeholders.run`. During `capture`, each is also added to a `Journal`.
    """

    sees_setup = True

    def __init__(self, rank: int, peers: Peers) -> None:
        super().__init__()
        self.notes: dict[str, None] = {}
        self.needs_ids = False
        """Whether the step's work depends on which ids arrive, and not only on how many."""
        self._in_plan: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._rank = rank
        self._peers = peers
        self._labels: list[str] = []
        self._phases: Collection[str] = ()
        self._journal: Journal | None = None
        self._branches: BranchGuard | None = None

    @property
    def recording(self) -> bool:
        return self._journal is not None and self._journal.step is not None

    def remark(self, text: str) -> None:
        """Add a note for the user's report. Repeats are dropped."""
        self.notes[text] = None

    def leave_to_the_plan(self, tensors: Sequence[torch.Tensor]) -> None:
        """Leave these tensors out of the captured memory, as the sharding plan counts them."""
        self._in_plan |= (tensor.untyped_storage() for tensor in tensors)

    @contextlib.contextmanager
    def watching_reads(self, test: TestState) -> Iterator[None]:
        """Watch for tensor values that are read on the host, and for branches on them.

        Nested use does nothing: a user's loop is watched from its start, before any capture.
        """
        __tracebackhide__ = True
        if self._branches:
            yield
            return
        self._branches = BranchGuard(test.setup_cost.places, self.remark)
        try:
            with watching_host_reads(self._read), self._branches.watching():
                yield
        finally:
            self._branches = None

    def capture(
        self, step: Callable[[], object], first: int, steps: int, test: TestState
    ) -> RankGraph:
        """Run `first` steps to reach a steady state, and return the graph of the next `steps`."""
        __tracebackhide__ = True
        self._journal = journal = Journal(self._rank, self._in_plan)
        self._phases, collecting = test.phases, gc.isenabled()
        try:
            with watching_waits(self._waited), self.watching_reads(test):
                for _ in range(first):
                    step()
                journal.begin()
                gc.disable()  # the moment of a collection would otherwise move the memory peak
                for journal.step in range(steps):
                    step()
            return journal.finish()
        finally:
            self._journal = None
            if collecting:
                gc.enable()

    def note(
        self,
        node: Node,
        inputs: Sequence[torch.Tensor] = (),
        outputs: Sequence[torch.Tensor] = (),
        work: object = None,
    ) -> None:
        """Add a node to the graph, if a capture is in progress."""
        if self._journal and not StepWithSetup.in_setup:
            node = self._with_phase_and_stream(node)
            # An optimizer reads its step count, which on a GPU too is kept on the host.
            if node.kind == "read" and node.phase == "optimizer":
                node.kind = "host"
            self._journal.add(node, inputs, outputs, work=work)

    def run_operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, inputs = dispatch.operator_name(func), tensors_in((args, kwargs))
        if dispatch.in_fake_mode():
            return func(*args, **kwargs)  # DTensor is only working out a result's shape.
        if any(map(dispatch.handles_own_dispatch, inputs)):
            return NotImplemented  # The subclass turns it into operators on plain tensors.
        if func.namespace == "profiler":
            if "enter" in name:
                self._labels.append(args[0])
            elif "exit" in name:
                del self._labels[-1:]
            return func(*args, **kwargs)
        if func.namespace == "c10d" and kind_of(name):
            return self._communicate(func, args, kwargs)
        if name == names.WRAP_PENDING_TENSOR:
            return func(*args, **kwargs)
        if func.namespace == names.FUNCTIONAL_COLLECTIVES and (kind_of(name) or "wait" in name):
            with self:  # to see the c10d operator within
                return dispatch.run_composite_kernel(func, args, kwargs)
        if name == placeholders.HASH_IDS:
            self.remark("hashed managed collisions are simulated without evictions or probing")
        result = placeholders.run(func, args, kwargs)
        if self._journal:
            written = tensors_in(result) or placeholders.written_by(func, args, kwargs)
            node = describe(func, args, kwargs, result, written)
            if node.kind == "read" and self._branches:
                self._branches.saw_read(inputs[0])
            self.note(node, inputs, written)
        return result

    def _communicate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        exchange, counted = SimulatedCollective.of(func, args, kwargs), as_collective(func, args)
        self._peers.answer(
            exchange, ids_only=self._within(_ID_EXCHANGE_LABEL) and not self.needs_ids
        )
        result, handle = finished(func, args, exchange)
        if self._journal and counted:
            name, (sends, receives) = exchange.group.group_name, exchange.bytes_by_peer()
            self._journal.graph.groups[name] = tuple(dist.get_process_group_ranks(exchange.group))
            node = Node(kind="collective", name=counted.kind, bytes=counted.bytes, group=name)
            node.sends, node.receives = sends, receives
            self.note(node, exchange.inputs, exchange.outputs, handle)
            if exchange.arguments.get("async_op") is False:
                self._waited(handle)
        return result

    def _waited(self, handle: object) -> None:
        if self._journal and self.is_steps_own_work():
            self._journal.waited(handle, self._with_phase_and_stream(Node(kind="wait", name="")))

    def _read(self, name: str, tensor: torch.Tensor) -> None:
        # Skip the simulation's own reads, during which no dispatch mode is active.
        if dispatch.active_modes() and self._branches:
            self._branches.saw_read(tensor)
            self.note(Node(kind="read", name=name), [tensor])

    def storage_emptied(self, storage: torch.UntypedStorage) -> None:
        """Record that a storage was resized to zero bytes."""
        if self._journal:
            self._journal.emptied(storage)

    def _within(self, pattern: str) -> bool:
        """Return whether any open profiler label matches the pattern."""
        return any(re.match(pattern, label) for label in self._labels)

    def _with_phase_and_stream(self, node: Node) -> Node:
        """Give the node its phase and stream, from the profiler labels that are open."""
        named = (
            label if label in self._phases else phase_of(label) for label in self._labels[::-1]
        )
        backward = dispatch.in_backward_pass()
        node.phase = "backward" if backward else next(filter(None, named), OTHER)
        node.stream = next((s for s, label in _STREAMS.items() if self._within(label)), MAIN_STREAM)
        return node
