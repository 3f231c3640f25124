"""The counter gate alone fails what costs something, at its line, and passes what does not."""

import re
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "cases/changes.py"
SOURCE = CASES.read_text()
COSTLY = {
    "full_collection": ("gc_collections", "garbage collector"),
    "chained_graph": ("retained_bytes", "autograd graphs"),
    "growing_list": ("retained_bytes", "only grows"),
    "kept_batches": ("retained_bytes", "a memory leak"),
    "backward": ("allocated_bytes", "embedding_dense_backward"),
    "longer_input": ("allocated_bytes", "indices of embedding 32 × 16 → 32 × 64"),
    "cycle": ("retained_bytes", "never freed"),
    "lookups": ("python_calls", "index"),
    "hidden_read[mask]": ("host_reads", "mask indexing"),
    "hidden_read[unique]": ("host_reads", "unique"),
    "hidden_read[repeat_interleave]": ("host_reads", "repeat_interleave"),
    "hidden_read[cpu]": ("host_reads", "cpu"),
    "lesser_rank": ("host_reads", "item"),
    "every_third_step": ("collective_calls", "an extra barrier"),
    "varying_batches": ("allocated_bytes", "clone"),
    "wrapped": ("host_reads", "(+1 read"),
    "deep_model": ("host_reads", "item"),
    "recompile": ("recompiles", "calls"),
}


@pytest.fixture(scope="module")
def changed(new_project):
    project = new_project()
    project.copy(CASES, "test_it.py")
    project.write("switch.py", "CHANGED = False")
    assert project.run("--recbench-gate=counters", "--recbench-update").status == 0
    project.write("switch.py", "CHANGED = True")
    return project.run("--recbench-gate=counters")


@pytest.mark.parametrize("case", COSTLY)
def test_a_cost_fails_and_its_line_is_named_first(changed, case):
    metric, words = COSTLY[case]
    result = changed.results[f"test_{case}"]
    number = SOURCE[: SOURCE.index(f"# {case}\n")].count("\n") + 1
    assert metric in result["failing"]
    assert words in result["diagnosis"][0]
    assert f" at test_it.py:{number}: " in result["diagnosis"][0]
    assert result["diagnosis"][0] in changed.messages[f"test_{case}"]


@pytest.mark.parametrize("case", re.findall(r"test_harmless\w+", SOURCE))
def test_what_costs_nothing_passes(changed, case):
    assert changed.outcomes[case] == "passed", changed.messages[case]
