import pytest
import torch

from pytest_recbench.workloads.collectives import exchanges

ENDINGS = {
    "test_misrouted": ("failure", "all_to_all delivered wrong data: 12"),
    "test_graph": ("skipped", "cuda_graph needs a GPU"),
    "test_too_small": ("error", "size=4 is too small for all_to_all: it needs 8 B"),
    "test_too_large": ("error", "each rank needs at least 100 TiB"),
    "test_one_host": ("skipped", "inter_host needs several hosts"),
}


@pytest.fixture(scope="module")
def run(run_cases):
    return run_cases("collectives")


def test_collectives_deliver_what_they_should(run):
    assert run.messages.keys() == ENDINGS.keys(), run.messages


@pytest.mark.parametrize("case", ENDINGS)
def test_a_case_that_cannot_pass_says_why(run, case):
    run.assert_ending(case, *ENDINGS[case])


def test_every_counter_is_stable(run):
    assert run.unstable() == {}


def test_a_misrouted_collective_has_no_result(run):
    assert "test_misrouted" not in run.results


def test_each_collective_sends_the_bytes_of_its_size(run):
    sent = {
        name.removeprefix("test_counted[")[:-1]: result["metrics"]["collective_bytes"]["parts"]
        for name, result in run.results.items()
        if name.startswith("test_counted")
    }
    whole = ("all_reduce", "reduce", "broadcast", "reduce_scatter", "all_to_all", "scatter")
    assert sent == {
        **{name: {name: 4096} for name in whole},
        **{name: {name: 2048} for name in ("all_gather", "gather")},
        **{name: {"send": 4096, "recv": 4096} for name in ("ping_pong", "send_recv")},
        "all_to_all_uneven": {"all_to_all": 6144},
        "barrier": {},
    }


def test_a_matmul_has_the_flops_of_its_size(run):
    assert run.results["test_compute[matmul+dim:8]"]["metrics"]["flops"]["value"] == 2 * 8**3


def test_an_embedding_kernel_looks_up_bags(run):
    assert "embedding_bag" in str(run.results["test_compute[embedding]"]["metrics"]["ops"])


@pytest.mark.parametrize("ranks", [2, 31, 32, 512])
def test_sums_are_exact_in_every_dtype_and_miss_no_rank(ranks):
    members = list(range(ranks))
    total = exchanges.total(members)
    assert 1 <= total.min() <= total.max() <= torch.iinfo(torch.int8).max
    assert all(exchanges.addend(rank, members)[:32].any() for rank in members)
