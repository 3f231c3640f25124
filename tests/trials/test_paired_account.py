"""What a paired run expects is what its revision has."""

import pytest

COUNTERS = ["--recbench-cpus=1", "--recbench-gate=counters"]
SOURCE = """
import os, pathlib, pytest
if "RANK" in os.environ: import torch
AFTER = {after}

def test_data(recbench):
    (pathlib.Path(__file__).parent / "config.txt").read_text()
    recbench(int)

def test_updated(recbench): recbench(lambda: torch.ones(200 if AFTER else 100))

def test_{name}(recbench): recbench(lambda: torch.ones(200 if AFTER else 100))

@pytest.mark.skipif(AFTER, reason="not today")
def test_skipped_now(recbench): recbench(int)

@pytest.mark.skip
def test_always_skipped(recbench): recbench(int)

def test_absolute(recbench):
    pathlib.Path({absolute!r}).read_text()
    recbench(int)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    absolute = str(project.path / "config.txt")
    project.write("config.txt", "before")
    project.write("test_it.py", SOURCE.format(after=False, name="old", absolute=absolute))
    gone = "def test_deleted(recbench): recbench(int)\ndef test_pruned(recbench): recbench(int)\n"
    project.write("test_gone.py", gone + "def test_unwanted(recbench): recbench(int)")
    project.run(*COUNTERS, "--recbench-update", "-k", "test_updated or test_pruned")
    project.commit()
    project.git("branch", "baseline")
    project.write("test_it.py", SOURCE.format(after=True, name="new", absolute=absolute))
    (project.path / "test_gone.py").unlink()
    project.run(*COUNTERS, "--recbench-update", "--recbench-prune", "-k", "test_updated")
    options = ["--recbench-strict", "--recbench-against=baseline", "-k", "not unwanted"]
    return project.run(*COUNTERS, *options)


def test_what_only_the_revision_measures_fails_the_run(run):
    failing = {test_id for test_id, one in run.report["missing"].items() if one["fails"]}
    assert run.status == 1
    assert failing == {
        "test_gone.py::test_deleted",
        "test_it.py::test_skipped_now",
    }


def test_the_trailer_for_a_missing_benchmark_is_printed(run):
    assert "Recbench-Allow: test_gone.py::test_deleted\n" in run.text


def test_a_pruned_baseline_allows_the_removal(run):
    allowed_by = run.report["missing"]["test_gone.py::test_pruned"]["allowed_by"]
    assert "baselines/counters/cpu-x1.json" in allowed_by["source"]


def test_an_updated_baseline_allows_the_regression(run):
    result = run.results["test_updated"]
    assert (result["verdict"], result["outcome"]) == ("regressed", "passed")


def test_a_file_that_both_sides_read_from_the_working_tree_is_named(run):
    notes = {
        name: "both sides read config.txt" in str(r["notes"]) for name, r in run.results.items()
    }
    assert (notes["test_absolute"], notes["test_data"]) == (True, False)
