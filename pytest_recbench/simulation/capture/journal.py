"""Recording one rank's graph: its nodes, their dependencies and costs, and tensor lifetimes."""

import gc
import math
import weakref
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from pytest_recbench._compat import dispatch, names
from pytest_recbench.rank.instruments.watching import tensors_in
from pytest_recbench.simulation.capture.placeholders import touches_no_elements
from pytest_recbench.simulation.graph import Lifetime, Node, RankGraph, Role, TensorUse
from pytest_recbench.simulation.hardware import Math

_MATH: dict[torch.dtype, Math] = {
    torch.float64: "fp64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8",
}
_GATHERS = ("embedding", "gather", "index", "index_select", "take")
_OVERWRITES = ("copy_", "fill_", "zero_")


class Journal:
    """Builds one rank's graph as its operators run. One is made for each capture.

    While `step` is None, it only learns which storages the step uses. `begin` drops those that have
    been freed since. Once the caller sets `step`, each `add` appends a node that depends on the
    last writers of its inputs. `finish` labels the storages that hold weights and optimizer state,
    and returns the graph.
    """

    def __init__(self, rank: int, counted_elsewhere: Container[torch.UntypedStorage] = ()) -> None:
        self.step: int | None = None
        self.graph = RankGraph(rank=rank)
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )
        self._emptied: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._counted_elsewhere = counted_elsewhere
        self._writers: dict[int, int] = {}
        self._in_flight: dict[int, object] = {}
        """The `Work` of each collective not yet waited for, by node index. Matched by identity."""

    def begin(self) -> None:
        """Forget the storages that have been freed, and count the rest as older than the graph."""
        gc.collect()
        storages = self.graph.storages
        alive = sorted(self._numbers.items(), key=lambda item: item[1])
        self.graph.storages = [storages[number] for _, number in alive]
        self._numbers.update({storage: number for number, (storage, _) in enumerate(alive)})
        for lifetime in self.graph.storages:
            lifetime.born, lifetime.role = None, "buffers"

    def add(
        self,
        node: Node,
        inputs: Sequence[torch.Tensor] = (),
        outputs: Sequence[torch.Tensor] = (),
        *,
        work: object = None,
    ) -> None:
        """Append a node. `work` is a collective's handle, by which `waited` later finds it."""
        given = self._uses(inputs, born=False)
        if self.step is None:
            self._uses(outputs, born=True)
            return
        if node.kind != "host":
            needed = {self._writers[u.storage] for u in given if u.storage in self._writers}
            node.after = sorted({*node.after, *needed})
            # DDP waits in C++, unseen, so add a wait where a collective's result is first used.
            if node.kind not in ("collective", "wait"):
                for index in node.after:
                    self._wait(index, node)
        node.step, node.inputs, node.outputs = self.step, given, self._uses(outputs, born=True)
        index = len(self.graph.nodes)
        self.graph.nodes.append(node)
        if node.kind != "host":
            self._writers |= {use.storage: index for use in node.outputs}
        if node.kind == "collective":
            self._in_flight[index] = work
            for use in (*node.inputs, *node.outputs):
                self.graph.storages[use.storage].role = "buffers"

    def waited(self, work: object, place: Node) -> None:
        """Record a wait for the collective that returned `work`, in `place`'s phase and stream."""
        for index in [index for index, held in self._in_flight.items() if held is work]:
            self._wait(index, place)

    def _wait(self, index: int, place: Node) -> None:
        if self._in_flight.pop(index, None) is not None:
            name = self.graph.nodes[index].name
            wait = Node(
                kind="wait", name=name, after=[index], phase=place.phase, stream=place.stream
            )
            self.add(wait)

    def _uses(self, tensors: Sequence[torch.Tensor], *, born: bool) -> list[TensorUse]:
        """Describe the tensors and register new storages, as allocated by this node if `born`."""
        uses = []
        for tensor in tensors:
            if tensor.is_meta or not dispatch.has_storage(tensor):
                continue
            if (storage := tensor.untyped_storage()) not in self._numbers:
                size = 0 if storage in self._counted_elsewhere else storage.nbytes()
                lifetime = Lifetime(bytes=size)
                if born or storage in self._emptied:
                    lifetime.born, lifetime.role = len(self.graph.nodes), "activations"
                self._numbers[storage] = len(self.graph.storages)
                self.graph.storages.append(lifetime)
                weakref.finalize(storage, self._freed, lifetime).atexit = False
            dtype = str(tensor.dtype).removeprefix("torch.")
            # A lazy module's parameter has a `size()`, and refuses `shape`.
            uses.append(TensorUse(self._numbers[storage], tuple(tensor.size()), dtype))
        return uses

    def emptied(self, storage: torch.UntypedStorage) -> None:
        """Record that a storage was resized to zero. Its next use counts as a new allocation."""
        self._emptied.add(storage)
        if (number := self._numbers.pop(storage, None)) is not None:
            self._freed(self.graph.storages[number])

    def _freed(self, lifetime: Lifetime) -> None:
        if lifetime.freed is None:
            lifetime.freed = len(self.graph.nodes)

    def finish(self) -> RankGraph:
        for thing in gc.get_objects():
            if torch.Tensor in type(thing).__mro__ and isinstance(thing, torch.nn.Parameter):
                self._label([thing], "weights")
            elif torch.optim.Optimizer in type(thing).__mro__:
                state = getattr(thing, "state", {})
                self._label(tensors_in(list(state.values())), "optimizer state")
        return self.graph.model_copy(deep=True)

    def _label(self, tensors: Iterable[torch.Tensor], role: Role) -> None:
        for whole in tensors:
            with torch.no_grad():
                tensor = whole.to_local() if hasattr(whole, "to_local") else whole  # FSDP2's shard
            plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            if plain and dispatch.has_storage(tensor) and tensor.untyped_storage() in self._numbers:
                self.graph.storages[self._numbers[tensor.untyped_storage()]].role = role


def describe(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    written: list[torch.Tensor],
) -> Node:
    """Return the graph node for one call of an operator, with its FLOPs and the bytes it moves."""
    full_name = dispatch.operator_name(func)
    name = full_name.removeprefix("aten::")
    if touches_no_elements(func) or "empty" in name.split("_"):
        return Node(kind="host", name=name)
    if full_name in (names.READ_SCALAR, "aten::equal", "aten::is_nonzero"):
        return Node(kind="read", name="item")
    read = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
    moved = sum(map(_size, written))
    if name in _GATHERS:
        moved *= 2
    if full_name.startswith(names.EMBEDDING_BAG) and "backward" not in name:
        moved += args[1].numel() * args[0].shape[1] * args[0].element_size()
        read = read[1:]
    elif name in (*_GATHERS, *_OVERWRITES) or name.startswith("new_") or name.endswith("_like"):
        read = read[1:]
    node = Node(kind="operator", name=name, bytes=moved + sum(map(_size, read)))
    if full_name.startswith(names.CPU_ATTENTION):
        node.flops = _attention_flops(args, backward=name.endswith("backward"))
    elif formula := flop_registry.get(func.overloadpacket):
        node.flops = int(formula(*args, **kwargs, out_val=result))
    if node.flops:
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        node.math = _MATH.get(tensors_in(args)[0].dtype, "tf32" if tf32 else "fp32")
    return node


def _attention_flops(args: tuple[Any, ...], *, backward: bool) -> int:
    """Return the FLOPs of CPU attention, for which torch has no formula.

    The forward pass has two matrix products, and the backward pass five.
    """
    query, key = args[1:3] if backward else args[:2]
    return int(2 * query.numel() * key.size(-2)) * (5 if backward else 2)


def _size(tensor: torch.Tensor) -> int:
    """Return the bytes that reading a tensor touches. An expanded dimension is read only once."""
    if tensor.layout != torch.strided:
        return _size(dispatch.sparse_values(tensor))
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size() if tensor.numel() else 0
