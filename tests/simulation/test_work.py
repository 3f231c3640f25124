"""The arithmetic and the memory traffic that an operator is charged."""

import pytest
import torch

from pytest_recbench.rank.instruments.watching import tensors_in
from pytest_recbench.simulation.capture.journal import describe

aten = torch.ops.aten


def node_of(operator, *args):
    result = operator(*args)
    return describe(operator, args, {}, result, tensors_in(result))


def test_an_elementwise_operator_reads_its_inputs_and_writes_its_result():
    node = node_of(aten.add.Tensor, torch.ones(10), torch.ones(10))
    assert (node.kind, node.name, node.bytes, node.flops) == ("operator", "add", 120, 0)


def test_an_expanded_dimension_is_read_once():
    assert node_of(aten.neg.default, torch.ones(1).expand(10)).bytes == 4 + 40


@pytest.mark.parametrize(("dtype", "math"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
def test_a_matrix_product_has_flops_in_the_precision_of_its_inputs(dtype, math):
    node = node_of(aten.mm.default, torch.ones(2, 3, dtype=dtype), torch.ones(3, 4, dtype=dtype))
    assert (node.flops, node.math) == (2 * 2 * 3 * 4, math)


def test_views_and_allocations_launch_nothing():
    assert node_of(aten.t.default, torch.ones(2, 2)).kind == "host"
    assert node_of(aten.empty_like.default, torch.ones(2)).kind == "host"


def test_reading_a_scalar_holds_the_host_up():
    assert node_of(aten._local_scalar_dense.default, torch.ones(())).kind == "read"


def test_a_gather_reads_only_the_rows_that_it_takes():
    node = node_of(aten.embedding.default, torch.ones(1000, 4), torch.tensor([0, 1]))
    assert node.bytes == 2 * 32 + 16


def test_a_copy_does_not_read_its_target():
    assert node_of(aten.copy_.default, torch.ones(10), torch.ones(10)).bytes == 80
