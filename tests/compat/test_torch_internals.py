import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode

from pytest_recbench._compat import dispatch, interpreter, names, torch_runtime


class Listing(dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(dispatch.operator_name(func))
        return func(*args, **(kwargs or {}))


def unscale():
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def test_a_fake_mode_is_seen():
    with FakeTensorMode():
        assert dispatch.in_fake_mode()
    assert not dispatch.in_fake_mode()


def test_an_operator_has_a_name_and_a_schema():
    operator = torch.ops.aten.add_.Tensor
    assert isinstance(operator, dispatch.Operator)
    assert dispatch.operator_name(operator) == "aten::add_"
    schema = dispatch.schema_of(operator)
    assert [argument.name for argument in schema.arguments] == ["self", "other", "alpha"]
    assert schema.is_mutable
    assert schema.returns[0].alias_info.is_write


@pytest.mark.parametrize(
    ("name", "work"),
    [
        (names.READ_SCALAR, lambda: torch.ones(1).item()),
        (names.UNSCALE_GRADIENTS, unscale),
        (names.TO_COPY, lambda: torch.ones(2).to(torch.float64)),
        (names.UNSAFE_VIEW, lambda: torch.ones(2, 3).t().reshape(-1)),
        (names.EMBEDDING_BAG, lambda: torch.nn.EmbeddingBag(2, 2)(torch.tensor([[0]]))),
    ],
)
def test_public_calls_dispatch_to_the_named_operators(name, work):
    with Listing() as mode:
        work()
    assert name in mode.seen


def test_modes_are_counted_and_can_be_disabled():
    with Listing() as mode:
        assert dispatch.active_modes() == 1
        with dispatch.modes_disabled():
            assert dispatch.active_modes() == 0
            torch.ones(1)
    assert mode.seen == []


def test_a_composite_kernel_shows_the_operators_within():
    tensor = torch.ones(2)
    with Listing() as mode:
        dispatch.run_composite_kernel(torch.ops.aten.clone.default, (tensor,), {})
    assert "aten::copy_" in mode.seen


def test_a_composite_operator_is_told_from_one_with_a_kernel():
    assert dispatch.is_composite(torch.ops.aten.matmul.default)
    assert not dispatch.is_composite(torch.ops.aten.mm.default)


def test_the_backward_pass_is_recognised():
    weight, seen = torch.ones((), requires_grad=True), []
    weight.register_hook(lambda _: seen.append(dispatch.in_backward_pass()))
    (weight * 2).backward()
    assert seen == [True]
    assert not dispatch.in_backward_pass()


def test_views_share_a_storage_id():
    tensor, other = torch.ones(4), torch.ones(4)
    ids = [dispatch.storage_id(one.untyped_storage()) for one in (tensor, tensor[1:], other)]
    assert ids[0] == ids[1] != ids[2]


def test_a_sparse_tensor_has_values_and_no_storage():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert dispatch.sparse_values(sparse).tolist() == [1.0, 2.0]
    assert not dispatch.has_storage(sparse)
    assert dispatch.has_storage(torch.ones(1))


def test_subclasses_that_dispatch_are_recognised():
    class Dispatching(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return NotImplemented

    assert dispatch.handles_own_dispatch(Dispatching._make_wrapper_subclass(Dispatching, (1,)))
    assert not dispatch.handles_own_dispatch(torch.nn.Parameter(torch.ones(1)))


def test_only_tensors_are_mapped():
    assert dispatch.map_tensors(len, ([torch.ones(3)], {"a": "b"})) == ([3], {"a": "b"})


def test_a_running_profiler_is_noticed():
    assert not torch_runtime.profiler_is_running()
    with torch.autograd.profiler.profile():
        assert torch_runtime.profiler_is_running()


def test_the_fx_tracer_logs_under_the_named_logger():
    assert sys.modules[torch.fx.Tracer.__module__].log.name == names.FX_TRACER_LOGGER


def test_the_spinning_kernel_exists():
    assert len(inspect.signature(torch.cuda._sleep).parameters) == 1


def test_a_mode_leaves_dynamo_alone_and_its_records_are_read():
    source = """
import torch
from pytest_recbench._compat import dispatch, torch_runtime

class Mode(dispatch.DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

with Mode():
    torch.ones(1)
assert not torch_runtime.has_imported_dynamo(), "a dispatch mode now imports dynamo"
assert torch_runtime.graphs_compiled() == 0

double = torch.compile(lambda x: x * 2, backend="eager")
assert torch_runtime.has_imported_dynamo(), "dynamo has moved"
with Mode():
    double(torch.ones(2))
    double(torch.ones(2, 2))
assert torch_runtime.graphs_compiled() == 2, "the mode changes compiling, or the counter has moved"
((reason, file, line),) = torch_runtime.recompilations()
assert "mismatch" in reason and file == "<string>" and line, "dynamo's records have new fields"
assert torch_runtime.seconds_compiling() > 0, "dynamo's timers have new names"
"""
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_graph_nodes_are_numbered_in_the_order_in_which_they_are_made():
    earlier = torch.ones(2, requires_grad=True) * 2
    boundary = dispatch.next_graph_node()
    assert dispatch.graph_node_of(earlier) < boundary <= dispatch.graph_node_of(earlier * 2)
    assert dispatch.graph_node_of(earlier[:1]) is None


def test_the_backward_pass_gives_the_number_of_the_node_that_it_is_running():
    doubled, seen = torch.ones(2, requires_grad=True) * 2, []
    doubled.grad_fn.register_hook(lambda *_: seen.append(dispatch.running_graph_node()))
    doubled.sum().backward()
    assert seen == [dispatch.graph_node_of(doubled)]
    assert dispatch.running_graph_node() is None


def test_a_data_loader_fetches_in_the_base_class_of_its_iterators():
    batches = iter(torch.utils.data.DataLoader([1]))
    assert type(batches).__next__ is vars(torch_runtime.DataLoaderIterator)["__next__"]


def test_the_frame_of_another_thread_can_be_read():
    with ThreadPoolExecutor(1) as pool:
        frame = pool.submit(interpreter.frame_of, threading.get_ident()).result(60)
    assert frame.f_code.co_name
