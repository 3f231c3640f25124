"""Placeholder tensors: CPU tensors with the right shape, no values, and no memory behind them.

Whatever would be computed from a placeholder is a placeholder too. Unlike torch's fake and meta
tensors, they mix freely with real ones. Ids and lengths stay real, since sizes follow from them.
"""

import math
import mmap
import operator
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from pytest_recbench._compat import dispatch, names
from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.instruments.watching import by_name, tensors_in

LARGE = 16 * 2**20
"""A new floating-point tensor of at least this many bytes is a placeholder."""
HASH_IDS = "fbgemm::zero_collision_hash"
_MMAP_FROM_BYTES = 2**18
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_MAX_SIZE_TO_COMPUTE = 2**29
_HOST = torch.device("cpu")
_META = torch.device("meta")
_PERMUTES = ("fbgemm::permute_1D_sparse_data", "fbgemm::permute_2D_sparse_data")
_MAKE_LENGTHS = "fbgemm::.*(sparse_data|sparse_features|batch_index_select)"
"""These operators return lengths beside floating-point results, and so have to run."""
_NEVER_RUN = f"{names.CPU_ATTENTION}|fbgemm::.*Quantized"
"""Attention is costly, and FBGEMM's quantizing refuses shapes on CPU that it takes on CUDA."""
_WHEN_HEALTHY = {
    "isfinite": True,
    "isnan": False,
    "isinf": False,
    "isposinf": False,
    "isneginf": False,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_placeholder_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_placeholder(tensor: torch.Tensor) -> bool:
    return dispatch.has_storage(tensor) and tensor.untyped_storage() in _placeholder_storages


def mark_as_placeholder(tensor: torch.Tensor) -> None:
    """Declare that the values of this tensor, and of all views of its storage, are unknown."""
    if dispatch.has_storage(tensor):
        _placeholder_storages.add(tensor.untyped_storage())


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return _like(torch.empty(shape, dtype=dtype, device=_META))


def _like(model: torch.Tensor) -> torch.Tensor:
    """Return a placeholder laid out like `model`. It reads as 0, and if large is mapped lazily."""
    size = model.untyped_storage().nbytes()
    if size < _MMAP_FROM_BYTES:
        memory = torch.zeros(size, dtype=torch.uint8)
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
        memory = torch.frombuffer(pages, dtype=torch.uint8)
    _placeholder_storages.add(storage := memory.untyped_storage())
    return torch.empty(0, dtype=model.dtype).set_(
        storage, model.storage_offset(), model.shape, model.stride()
    )


def allow_emptying(seen: Callable[[torch.UntypedStorage], None]) -> None:
    """Patch `UntypedStorage.resize_` to accept placeholders, for the rest of the process.

    `seen` is called with each storage that is resized to zero, which is how FSDP frees parameters.
    """
    plain = torch.UntypedStorage.resize_

    def resize(storage: torch.UntypedStorage, size: int) -> Any:
        if not size:
            seen(storage)
        # Mapped pages cannot be resized, and cost nothing.
        if storage in _placeholder_storages and size <= storage.nbytes():
            return storage
        with dispatch.modes_disabled():
            return plain(storage, size)

    torch.UntypedStorage.resize_ = resize  # type: ignore[assignment,method-assign]


def touches_no_elements(func: Any) -> bool:
    """Return whether the operator only makes a view, or reads or changes metadata."""
    name = dispatch.operator_name(func)
    if name == "aten::is_nonzero":
        return False
    return (
        func.is_view
        or torch.Tag.inplace_view in func.tags
        or name in (names.UNSAFE_VIEW, "aten::set_", "aten::record_stream")
        or name.startswith(("aten::unsafe_split", "aten::sym_", "aten::is_"))
    )


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Return the tensors that the operator changes in place."""
    schema, given = dispatch.schema_of(func).arguments, by_name(func, args, kwargs)
    return tensors_in([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


def run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator if that is cheap and its inputs have values, or else return placeholders."""
    name, inputs = dispatch.operator_name(func), tensors_in((args, kwargs))
    if name == "aten::record_stream":
        return None
    if touches_no_elements(func):
        return func(*args, **kwargs)
    if name == HASH_IDS:
        # Its CPU kernel cannot insert ids. Evict none, since ids expire only after hours.
        return placeholder(args[0].shape, torch.int64), torch.empty(0, dtype=torch.int64)
    creates = name.startswith("aten::new_") or name.endswith("_like") or not inputs
    if creates and any(
        argument.name == "device" and argument.kwarg_only
        for argument in dispatch.schema_of(func).arguments
    ):
        return _create(func, args, kwargs, inputs)
    placeholders = [tensor for tensor in inputs if is_placeholder(tensor)]
    if any(tensor.is_meta for tensor in inputs):
        return func(*args, **kwargs)
    never_run = func.overloadpacket in flop_registry or re.match(_NEVER_RUN, name)
    if not (placeholders or never_run or _is_large(func, args, kwargs, inputs)):
        return func(*args, **kwargs)
    if name == names.READ_SCALAR:
        return torch.zeros((), dtype=args[0].dtype).item()
    if (healthy := _when_healthy(name, args)) is not None and not kwargs:
        return torch.full(args[0].shape, healthy)
    if name == names.UNSCALE_GRADIENTS:
        return None  # It would set its flag only for a gradient that is not finite.
    if name in _PERMUTES and not any(map(is_placeholder, args[:2])):
        return _permute(*args[:4])
    if not re.match(_MAKE_LENGTHS, name):
        try:
            return _shapes_only(func, args, kwargs)
        except RuntimeError:
            pass  # It needs values, has no meta kernel, or is wrong: the real one will tell.
    return _on_zeros(func, args, kwargs, placeholders)


def _when_healthy(name: str, args: Sequence[Any]) -> bool | None:
    """Return what a check for NaN or infinity gives on finite values, or None if it is not one.

    `torch.isfinite` arrives as `x == x` and `abs(x) != inf`.
    """
    check = name.removeprefix("aten::")
    if check not in (*_WHEN_HEALTHY, *_COMPARISONS) or args[0].numel() > _MAX_SIZE_TO_COMPUTE:
        return None
    if check in _WHEN_HEALTHY:
        return _WHEN_HEALTHY[check]
    if args[1] is args[0]:
        return bool(getattr(operator, check)(0.0, 0.0))
    # Only plus infinity: masked attention scores hold minus infinity in a healthy run.
    if isinstance(args[1], float) and args[1] == math.inf:
        return bool(getattr(operator, check)(0.0, args[1]))
    return None


def _create(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> Any:
    """Run a factory such as `zeros`, and give a placeholder if its result would be large."""
    device = kwargs.get("device") or (inputs[0].device if inputs else _HOST)
    if device.type == _HOST.type:
        elsewhere = dispatch.map_tensors(_as_meta, args)
        model = func(*elsewhere, **{**kwargs, "device": _META})
        if model.is_floating_point() and model.untyped_storage().nbytes() >= LARGE:
            return _like(model)
    return func(*args, **kwargs)


def _is_large(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[torch.Tensor]) -> bool:
    """Return whether a float input or result is large. Small inputs can broadcast to any size."""
    sizes = [t.numel() * t.element_size() for t in inputs if t.is_floating_point()]
    if func.namespace != "aten" or not sizes:
        return False
    if max(sizes) >= LARGE:
        return True
    if kwargs.get("device") or dispatch.schema_of(func).is_mutable:
        return False
    try:
        meta_args, meta_kwargs = dispatch.map_tensors(_as_meta, (args, kwargs))
        results = tensors_in(func(*meta_args, **meta_kwargs))
    except RuntimeError:
        return False
    return any(result.is_floating_point() and result.nbytes >= LARGE for result in results)


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _shapes_only(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the operator's meta kernel, and give placeholders of the shapes that it returns."""
    originals: dict[int, torch.Tensor] = {}

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        originals[id(meta := _as_meta(tensor))] = tensor
        return meta

    def from_meta(meta: torch.Tensor) -> torch.Tensor:
        if (original := originals.get(id(meta))) is None:
            return _like(meta)
        return original if original.shape == meta.shape else original.set_(_like(meta))  # type: ignore[call-overload]

    meta_args, meta_kwargs = dispatch.map_tensors(to_meta, (args, kwargs))
    if meta_kwargs.get("device"):
        if meta_kwargs["device"].type != _HOST.type:
            return func(*args, **kwargs)
        meta_kwargs["device"] = _META
    result = dispatch.map_tensors(from_meta, func(*meta_args, **meta_kwargs))
    for tensor in written_by(func, args, kwargs):
        mark_as_placeholder(tensor)
    return result


def _permute(order: Any, lengths: Any, values: Any, weights: Any = None) -> tuple[Any, ...]:
    """Reorder a jagged tensor's lengths, and return placeholders for its values."""
    lengths = lengths[order.long()]
    count = [int(lengths.sum())]
    return lengths, *(t if t is None else placeholder(count, t.dtype) for t in (values, weights))


def _on_zeros(
    func: Any, args: Any, kwargs: dict[str, Any], placeholders: list[torch.Tensor]
) -> Any:
    """Run the real kernel, as a last resort, on the zeros that placeholders read as."""
    name, inputs = dispatch.operator_name(func), tensors_in((args, kwargs))
    deciding = [tensor for tensor in inputs if not tensor.is_floating_point()] or inputs
    if any(map(is_placeholder, deciding)) and (
        torch.Tag.dynamic_output_shape in func.tags or name.startswith("fbgemm::")
    ):
        raise RecbenchError(
            f"cannot simulate {name}: the size of its result depends on values that a simulation "
            "does not compute. Use a mask in place of a selection, or run it on real devices."
        )
    if (
        sum(tensor.numel() * tensor.element_size() for tensor in placeholders)
        > _MAX_SIZE_TO_COMPUTE
    ):
        raise RecbenchError(
            f"cannot simulate {name}: its meta kernel is missing or failed, and its inputs are too "
            "large to run it on. Register one with torch.library.register_fake."
        )
    try:
        result = func(*args, **kwargs)
    except NotImplementedError:
        raise RecbenchError(
            f"cannot simulate {name}: it has neither a meta nor a CPU kernel. Register one with "
            "torch.library.register_fake."
        ) from None
    from_real_ids = not any(map(is_placeholder, deciding))
    for tensor in [*tensors_in(result), *written_by(func, args, kwargs)]:
        if tensor.is_floating_point() or not from_real_ids:
            mark_as_placeholder(tensor)
    return result
