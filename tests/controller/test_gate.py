"""Update, check, fail and accept, on real ranks with a virtual clock."""

import json
import shlex

import pytest
from support.benchmarks import write

from pytest_recbench.cli.main import main


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    write(project)
    project.commit()
    return project.run("--recbench-update")


@pytest.fixture(scope="module")
def slower(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    write(project, a=0.03, lenient=0.03)
    return project.run()


def recorded_entries(run):
    files = [json.loads(text) for text in run.project.baselines().values()]
    return [file["benchmarks"]["test_it.py::test_a"] for file in files]


def test_without_a_baseline_a_benchmark_is_new_and_nothing_is_written(project):
    write(project)
    project.commit()
    assert project.run().verdicts() == {"test_a": "new", "test_lenient": "new"}
    assert not (project.path / "baselines").exists()


def test_an_update_passes_and_writes_counters_and_timings(recorded):
    assert recorded.status == 0
    assert len(recorded_entries(recorded)) == 2


def test_a_baseline_names_its_commit(recorded):
    for entry in recorded_entries(recorded):
        assert recorded.project.git("rev-parse", "HEAD").startswith(entry["commit"])


def test_a_baseline_names_the_versions_of_the_libraries(recorded):
    for entry in recorded_entries(recorded):
        assert {"torch", "torchrec", "fbgemm", "recbench"} < entry["versions"].keys()


def test_the_same_code_passes_a_strict_check(project, recorded):
    project.continue_from(recorded)
    run = project.run("--recbench-strict", "--recbench-cpus=2")
    assert (run.status, set(run.verdicts().values())) == (0, {"unchanged"})


def test_a_slowdown_fails_only_the_test_whose_tolerance_it_exceeds(slower):
    assert slower.status == 1
    assert slower.outcomes == {"test_a": "failure", "test_lenient": "passed"}


def test_a_failure_leads_with_the_change_and_gives_its_interval(slower):
    assert slower.messages["test_a"].startswith("cause: test_it.py:10 (undoing it restores")
    assert "regressed: step_time 10.0 ms → 30.0 ms, +200%" in slower.messages["test_a"]
    assert "95% interval +" in slower.messages["test_a"]


def test_a_failure_says_how_to_update_the_baseline(slower):
    assert "pytest test_it.py::test_a --recbench-update" in slower.messages["test_a"]


def test_the_summary_does_not_repeat_the_failure(slower):
    summary = slower.text.partition("= recbench: ")[2].partition("short test summary")[0]
    assert "1 regressed" in summary
    assert "cause: " not in summary


def test_an_update_says_that_it_accepted_the_slowdown(new_project, slower):
    project = new_project()
    project.continue_from(slower)
    run = project.run("--recbench-update", "-k", "test_a")
    assert (run.status, "1 regressed and accepted as the new baseline" in run.text) == (0, True)


def test_a_failure_changes_no_baseline(recorded, slower):
    assert slower.project.baselines() == recorded.project.baselines()


def test_the_report_holds_both_values_and_the_interval(slower):
    step = slower.results["test_a"]["metrics"]["step_time"]
    assert (step["value"], step["baseline"], step["unit"]) == (0.03, 0.01, "s")
    assert step["interval"][0] < step["change"] < step["interval"][1]


@pytest.fixture(scope="module")
def faster_than_accepted(new_project, slower):
    project = new_project()
    project.continue_from(slower)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.path)
        assert main(shlex.split(slower.messages["test_a"].rpartition(": recbench ")[2])) == 0
    write(project, a=0.015)
    return project.run("-k", "test_a")


def test_the_last_line_of_a_failure_accepts_it_as_the_baseline(faster_than_accepted):
    run = faster_than_accepted
    assert (run.status, run.verdicts()) == (0, {"test_a": "improved"})


def test_an_improvement_suggests_an_update(faster_than_accepted):
    assert "--recbench-update" in faster_than_accepted.text


def test_a_deselected_test_is_no_orphan(faster_than_accepted):
    assert faster_than_accepted.report["orphans"] == []


def test_a_step_that_raises_during_an_update_changes_no_baseline(project, recorded):
    project.continue_from(recorded)
    write(project, a="1 / 0", lenient=0.5, samples=9)
    run = project.run("--recbench-update", "-k", "test_a")
    assert run.status == 1
    assert "ZeroDivisionError" in run.messages["test_a"]
    assert project.baselines() == recorded.project.baselines()


def test_a_test_that_fails_after_measuring_writes_no_baseline(project):
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.fixture
        def broken():
            yield
            raise OSError
        def test_assertion(recbench):
            assert recbench(int).counters["ops"] == 5
        def test_teardown(recbench, broken):
            recbench(int)
        """,
    )
    run = project.run("--recbench-update", "--recbench-gate=counters")
    assert "passed" not in run.outcomes.values()
    assert project.baselines() == {}
