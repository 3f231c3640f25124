"""Private parts of torch's dispatcher and autograd: modes, schemas, storages and graph nodes.

Dispatch modes call these for every operator, so many are aliases that add no Python frame.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils import _device, _python_dispatch, _pytree

from pytest_recbench._compat import torch_runtime

Operator = torch._ops.OpOverload
"""One overload of an operator. A mode is also handed higher-order operators, which are not."""
schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")
operator_name: Callable[[Any], str] = attrgetter("_schema.name")
"""The name without its overload, such as `aten::add`."""
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
"""False for sparse tensors, whose `untyped_storage()` raises."""
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
"""The same for all views of one storage, for as long as it lives."""
handles_own_dispatch: Callable[[torch.Tensor], bool] = attrgetter("_python_dispatch")
"""Whether the tensor is of a subclass that defines `__torch_dispatch__`."""
active_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""How many dispatch modes are on. A mode is off while it handles an operator."""
modes_disabled: Callable[[], AbstractContextManager[object]] = (
    _python_dispatch._disable_current_modes
)
MODE_KEYS = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)
"""The dispatch keys that a thread includes while any mode is on."""
set_key_included = torch._C._dispatch_tls_set_dispatch_key_included
KEY_GUARDS: tuple[Any, ...] = (torch._C._InferenceMode, torch._C._ForceDispatchKeyGuard)
"""The context managers by which `inference_mode` and compiled functions restore those keys."""
DeviceContext = _device.DeviceContext
"""The mode behind `torch.set_default_device` and `with torch.device(...)`."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A `TorchDispatchMode` that neither imports dynamo nor changes what it compiles."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if torch_runtime.has_imported_dynamo():
            hidden = torch.compiler.disable(type(self).__torch_dispatch__)
            self.__torch_dispatch__ = MethodType(hidden, self)  # type: ignore[method-assign]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keep torch from hiding this mode from dynamo, which takes seconds to import."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep compiled functions compiled. By default they run eagerly while a mode is on."""
        return True


def is_composite(operator: Any) -> bool:
    """Return whether the operator is made of other operators, which its `decompose` runs."""
    return bool(operator._can_decompose())


def in_backward_pass() -> bool:
    """Whether this thread is running a node of an autograd graph."""
    return torch._C._current_graph_task_id() >= 0


def in_fake_mode() -> bool:
    """Whether a `FakeTensorMode` is on, under which operators make shapes and do no work."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def run_composite_kernel(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an operator's implementation directly, so that modes see the operators within it."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def map_tensors(function: Callable[[torch.Tensor], object], tree: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to each tensor."""
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """The stored values of a sparse tensor, which need not be coalesced."""
    return tensor._values()


next_graph_node: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that autograd will give to the next node that this thread adds to a graph."""


def running_graph_node() -> int | None:
    """The number of the node that this thread is running, in a backward pass."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def graph_node_of(tensor: torch.Tensor) -> int | None:
    """Return the number of the node that made a tensor. None for a view, where asking can raise."""
    if tensor._is_view() or tensor.grad_fn is None:
        return None
    return int(tensor.grad_fn._sequence_nr())


def replace_factory(name: str, replacement: Callable[..., Any]) -> None:
    """Replace the factory `torch.NAME`, without breaking default devices or TorchScript."""
    _device._device_constructors()  # Fill its cache while the original is still in place.
    _builtins._register_builtin(replacement, f"aten::{name}")
    setattr(torch, name, replacement)


def allow_on_lazy_parameters(method: Callable[..., Any]) -> None:
    """Add `method` to the few that a lazy parameter accepts before it has a shape."""
    mixin: Any = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    mixin._allowed_methods.append(method)
