"""Baselines whose tests are gone."""

import json

import pytest

COUNTERS = "--recbench-gate=counters"
ORPHANS = ["test_gone.py::test_file", "test_it.py::test_old"]


@pytest.fixture(scope="module")
def after_changes(new_project):
    project = new_project()
    body = "def test_{}(recbench): recbench(int)\n".format
    project.write("test_it.py", body("kept") + body("old") + body("skipped"))
    project.write("test_gone.py", body("file"))
    project.write("test_skip.py", body("module"))
    project.run("--recbench-update", COUNTERS)
    (project.path / "test_gone.py").unlink()
    project.write("test_skip.py", "import pytest\npytest.importorskip('no_such_module')")
    skip = "import pytest\n@pytest.mark.skip\n"
    project.write("test_it.py", body("kept") + body("renamed") + skip + body("skipped"))
    return project.run(COUNTERS)


@pytest.fixture
def project(project, after_changes):
    project.continue_from(after_changes)
    return project


def test_removed_tests_are_orphans_and_skipped_ones_are_not(after_changes):
    assert (after_changes.status, after_changes.report["orphans"]) == (1, ORPHANS)


def test_without_git_a_renamed_test_is_new(after_changes):
    assert after_changes.verdicts() == {"test_kept": "unchanged", "test_renamed": "new"}


def test_orphans_fail_a_strict_run_whose_tests_pass(project):
    run = project.run(COUNTERS, "--recbench-strict", "--recbench-cpus=2", "-k", "kept")
    assert (run.status, run.outcomes["test_kept"]) == (1, "passed")
    assert run.report["orphans"] == ORPHANS


def test_a_file_that_was_collected_in_part_has_no_orphans(project):
    assert project.run("test_it.py::test_skipped").report["orphans"] == ORPHANS[:1]


def test_pruning_while_only_collecting_lists_orphans_and_keeps_them(project):
    before = project.baselines()
    assert ORPHANS[0] in project.run("--recbench-prune", "--collect-only").text
    assert project.baselines() == before


def test_pruning_removes_the_orphans_alone(project):
    project.run("--recbench-prune", "-k", "skipped")
    (text,) = project.baselines().values()
    kept = ["test_it.py::test_kept", "test_it.py::test_skipped", "test_skip.py::test_module"]
    assert list(json.loads(text)["benchmarks"]) == kept
