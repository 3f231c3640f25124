"""How much arithmetic an operator does, and how much memory it reads and writes."""

import math
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from pytest_recbench._compat import dispatch, names
from pytest_recbench.rank.instruments.watching import tensors_in
from pytest_recbench.simulation.capture.placeholders import touches_no_elements
from pytest_recbench.simulation.graph import Node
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


def describe(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    written: list[torch.Tensor],
) -> Node:
    """The graph node for one call of an operator, with its FLOPs and the bytes that it moves."""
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
    """torch counts only the GPU's kernels. Forward has two matrix products, and backward five."""
    query, key = args[1:3] if backward else args[:2]
    return int(2 * query.numel() * key.size(-2)) * (5 if backward else 2)


def _size(tensor: torch.Tensor) -> int:
    """The bytes that reading a tensor touches. An expanded dimension is read only once."""
    if tensor.layout != torch.strided:
        return _size(dispatch.sparse_values(tensor))
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size() if tensor.numel() else 0
