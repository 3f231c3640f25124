"""Attention, FSDP2 and 2D parallel. Most checks are on the ranks, in `cases/parallel.py`."""

import pytest

ENDINGS = {
    "test_uneven_replicas": ("skipped", "replicas=3 must divide the number of ranks, 2"),
    "test_nothing_to_sync": ("error", "set replicas too"),
    "test_nothing_for_fsdp": ("skipped", "no dense layers"),
    "test_fsdp_with_accumulation": ("skipped", "would reduce at every step"),
    "test_uneven_heads": ("error", "attention_heads=3 must divide embedding_dim=16"),
}


@pytest.fixture(scope="module")
def run(run_cases):
    return run_cases("parallel")


def test_each_trains_as_the_unsharded_model_does(run):
    assert run.messages.keys() == ENDINGS.keys(), run.messages


@pytest.mark.parametrize("case", ENDINGS)
def test_a_case_that_cannot_pass_says_why(run, case):
    run.assert_ending(case, *ENDINGS[case])
