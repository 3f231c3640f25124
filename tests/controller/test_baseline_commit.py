"""A plain pytest times the working tree beside the commit that holds its baselines."""

import json
import shutil

import pytest

BENCHMARK = """
import os, pytest
from virtual_time import clock
import library, model

@pytest.mark.recbench(budget=0.6, gate=["step_time", "collective_calls"])
def test_{}(recbench, clock):
    seconds = model.SECONDS * library.FACTOR * float(os.environ.get("SLOWNESS", 1))
    recbench(lambda: clock.spend(seconds))
"""
ONE_RANK = "--recbench-cpus=1"
ONLY_A = [ONE_RANK, "test_a.py"]
OTHER_PLUGINS = "-p benchmark -p pytest_cov -p randomly -p rerunfailures -p timeout -p xdist"


def write_model(project, seconds, more=""):
    project.write("model.py", f"SECONDS = {seconds}\n{more}")


def step_time(run, test="test_a"):
    return run.results[test]["metrics"]["step_time"]


def move_to_another_machine(project):
    (path,) = project.path.glob("baselines/timings/*.json")
    file = json.loads(path.read_text())
    file["platform"]["cpu"] = "Another"
    for entry in file["benchmarks"].values():
        entry["metrics"]["step_time"]["value"] /= 10
    path.write_text(json.dumps(file))


@pytest.fixture(scope="module")
def updated(new_project):
    """The baselines are of uncommitted changes on a branch. The library is in no commit."""
    project = new_project()
    project.write("tox.ini", f"{project.read('tox.ini').strip()} {OTHER_PLUGINS}\n")
    project.write(".gitignore", "library.py")
    project.write("library.py", "FACTOR = 1")
    project.write("notes.md", "")
    for name in "ab":
        project.write(f"test_{name}.py", BENCHMARK.format(name))
    write_model(project, 0.005)
    project.commit()
    project.git("branch", "-M", "main")
    project.git("switch", "-qc", "work")
    write_model(project, 0.01)
    return project.run(ONE_RANK, "--recbench-update")


@pytest.fixture
def uncommitted(project, updated):
    project.continue_from(updated)
    return project


@pytest.fixture
def squashed(uncommitted):
    uncommitted.commit()
    uncommitted.git("switch", "-q", "main")
    uncommitted.git("merge", "-q", "--squash", "work")
    uncommitted.commit()
    uncommitted.git("branch", "-qD", "work")
    return uncommitted


@pytest.fixture
def elsewhere(squashed):
    move_to_another_machine(squashed)
    squashed.commit()
    return squashed


def test_a_baseline_from_a_dirty_tree_on_a_squashed_branch_gates_time(squashed):
    commit = squashed.git("rev-parse", "--short=12", "HEAD").strip()
    write_model(squashed, 0.012)
    squashed.commit()
    run = squashed.run(*ONLY_A)
    run.assert_endings({"test_a": ("failure", "step_time 10.0 ms → 12.0 ms")})
    assert f"against the baseline's commit {commit}" in run.messages["test_a"]


def test_a_baseline_from_another_machine_catches_a_slowdown(elsewhere):
    write_model(elsewhere, 0.012)
    elsewhere.run(*ONLY_A).assert_endings({"test_a": ("failure", "step_time 10.0 ms → 12.0 ms")})


def test_an_edit_to_one_test_file_times_only_its_benchmarks(elsewhere):
    elsewhere.write("test_b.py", BENCHMARK.format("b") + "# edited")
    elsewhere.write("notes.md", "edited")
    run = elsewhere.run(ONE_RANK, "--recbench-strict")
    assert (run.status, set(run.verdicts().values())) == (0, {"unchanged"})
    assert {name for name, one in run.results.items() if one["timed_against"]} == {"test_b"}
    assert "1 not timed: nothing that it reads differs from its baseline's commit" in run.text


@pytest.mark.parametrize(
    ("model", "file", "text"),
    [
        ("SECONDS = float(open('time.txt').read())", "time.txt", "{}"),
        ("exec(open('config.py').read())", "config.py", "SECONDS = {}"),
        ("from test_b import SECONDS", "test_b.py", "SECONDS = {}\ndef test_b(recbench): 0"),
    ],
    ids=["opened", "executed", "another test file"],
)
def test_a_change_is_seen_in_whatever_the_benchmark_reads(elsewhere, model, file, text):
    elsewhere.write("model.py", model)
    elsewhere.write(file, text.format(0.01))
    elsewhere.run(*ONLY_A, "--recbench-update", "--recbench-gate=counters")
    elsewhere.commit()
    elsewhere.write(file, text.format(0.02))
    run = elsewhere.run(ONE_RANK)
    assert (step_time(run)["verdict"], step_time(run)["baseline"]) == ("regressed", 0.01)


@pytest.mark.parametrize(
    "model",
    [
        "SECONDS = read()",
        "def __getattr__(name):\n    return read() if name == 'SECONDS' else object().nothing",
    ],
    ids=["at import", "in the test"],
)
def test_a_change_is_seen_in_a_file_that_only_a_child_process_reads(elsewhere, model):
    read = "import subprocess\nread = lambda: float(subprocess.check_output(['cat', 'time.txt']))\n"
    elsewhere.write("model.py", read + model)
    elsewhere.write("time.txt", "0.01")
    elsewhere.run(*ONLY_A, "--recbench-update", "--recbench-gate=counters")
    elsewhere.commit()
    elsewhere.write("time.txt", "0.02")
    assert step_time(elsewhere.run(*ONLY_A))["verdict"] == "regressed"


def test_small_slowdowns_add_up_against_the_baselines_commit(elsewhere):
    for seconds in (0.0104, 0.0108, 0.0112):
        write_model(elsewhere, seconds)
        elsewhere.commit()
    assert step_time(elsewhere.run(*ONLY_A))["verdict"] == "regressed"


def test_an_update_accepts_a_slowdown_that_moves_no_counter(elsewhere):
    write_model(elsewhere, 0.02)
    elsewhere.run(*ONLY_A, "--recbench-update", "--recbench-gate=counters")
    elsewhere.commit()
    elsewhere.run(ONE_RANK).assert_endings({"test_b": ("failure", "step_time")})


def test_an_update_of_untouched_code_changes_nothing(squashed):
    squashed.run(ONE_RANK, "--recbench-update")
    assert squashed.git("status", "--porcelain") == ""


@pytest.fixture
def shallow(squashed, tmp_path):
    squashed.commit()
    squashed.git("clone", "-q", "--bare", "--depth=1", squashed.path.as_uri(), str(tmp_path / "g"))
    shutil.copy(tmp_path / "g/shallow", squashed.path / ".git/shallow")
    write_model(squashed, 0.02)
    return squashed


def test_in_a_shallow_clone_stored_times_decide(shallow):
    run = shallow.run(*ONLY_A)
    run.assert_endings({"test_a": ("failure", "step_time 10.0 ms → 20.0 ms")})
    assert "git fetch --unshallow" in run.messages["test_a"]


def test_a_shallow_clone_on_another_machine_cannot_check_time(shallow):
    move_to_another_machine(shallow)
    run = shallow.run(*ONLY_A)
    run.assert_endings({"test_a": ("failure", "git fetch --unshallow")})
    assert run.verdicts() == {"test_a": "incomparable"}


@pytest.mark.parametrize("repository", [True, False], ids=["uncommitted", "no repository"])
def test_without_a_commit_stored_times_decide(uncommitted, repository):
    if not repository:
        shutil.rmtree(uncommitted.path / ".git")
    assert uncommitted.run(*ONLY_A).verdicts() == {"test_a": "unchanged"}
    write_model(uncommitted, 0.02)
    uncommitted.run(*ONLY_A).assert_endings({"test_a": ("failure", "10.0 ms → 20.0 ms")})


def test_a_slower_library_at_the_same_commit_fails(squashed):
    squashed.write("library.py", "FACTOR = 2")
    squashed.run(*ONLY_A).assert_endings({"test_a": ("failure", "outside the repository")})


def test_a_slowdown_set_by_a_variable_fails_although_both_sides_have_it(squashed, monkeypatch):
    monkeypatch.setenv("SLOWNESS", "2")
    write_model(squashed, 0.01, "# edited")
    run = squashed.run(*ONLY_A)
    run.assert_endings({"test_a": ("failure", "outside the repository")})
    assert run.results["test_a"]["timed_against"]


EXCLUSIVE = """
import fcntl
if "RANK" in __import__("os").environ:
    fcntl.flock(DEVICE := open({!r}), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


def test_two_sides_that_do_not_fit_together_run_one_at_a_time(elsewhere, tmp_path):
    (tmp_path / "device").touch()
    write_model(elsewhere, 0.01, EXCLUSIVE.format(str(tmp_path / "device")))
    elsewhere.run(*ONLY_A, "--recbench-update", "--recbench-gate=counters")
    elsewhere.commit()
    write_model(elsewhere, 0.012, EXCLUSIVE.format(str(tmp_path / "device")))
    run = elsewhere.run(*ONLY_A)
    run.assert_endings({"test_a": ("failure", "the two sides were timed one at a time")})
    assert step_time(run)["change"] == pytest.approx(0.2, rel=0.01)


def test_a_script_is_timed_whichever_tracked_file_differs(project):
    project.write("train.py", "import pytest_recbench\nwhile True: pytest_recbench.tick()")
    project.write("bench_train.yaml", "script: train.py\nbudget: 0.3\ntolerance: 900%")
    project.write("notes.md", "")
    project.run(ONE_RANK, "--recbench-update", "--recbench-gate=counters")
    project.commit()
    assert project.run(ONE_RANK).results["script"]["not_timed"]
    project.write("notes.md", "edited")
    assert project.run(ONE_RANK).results["script"]["timed_against"]


def test_a_merge_does_not_make_a_later_slowdown_the_reference(uncommitted):
    uncommitted.commit()
    write_model(uncommitted, 0.012)
    uncommitted.commit()
    uncommitted.git("switch", "-q", "main")
    uncommitted.git("merge", "-q", "--no-ff", "-m", "Merge", "work")
    move_to_another_machine(uncommitted)
    uncommitted.run(*ONLY_A).assert_endings({"test_a": ("failure", "10.0 ms → 12.0 ms")})


def test_moving_the_baselines_does_not_accept_a_slowdown(elsewhere):
    elsewhere.git("mv", "baselines", "perf")
    write_model(elsewhere, 0.012)
    elsewhere.commit()
    run = elsewhere.run(*ONLY_A, "--recbench-baselines=perf")
    run.assert_endings({"test_a": ("failure", "10.0 ms → 12.0 ms")})


def test_moving_a_baseline_with_its_test_does_not_accept_a_slowdown(elsewhere):
    elsewhere.git("mv", "test_a.py", "test_c.py")
    write_model(elsewhere, 0.012)
    elsewhere.run(ONE_RANK, "-k", "test_b", "--recbench-update", "--recbench-gate=counters")
    elsewhere.commit()
    assert "test_a.py::" not in "".join(elsewhere.baselines().values())
    elsewhere.run(ONE_RANK).assert_endings({"test_a": ("failure", "10.0 ms → 12.0 ms")})


@pytest.mark.parametrize(("accepted", "then", "status"), [(0.02, 0.02, 0), (0.005, 0.01, 1)])
def test_times_from_before_an_update_elsewhere_are_not_trusted(squashed, accepted, then, status):
    write_model(squashed, accepted)
    squashed.run(*ONLY_A, "--recbench-update", "--recbench-gate=counters")
    squashed.commit()
    write_model(squashed, then)
    assert squashed.run(*ONLY_A).status == status


def test_a_project_in_a_subfolder_of_its_repository_is_timed(project):
    project.write("ranking/tox.ini", project.read("tox.ini"))
    project.write("ranking/test_a.py", BENCHMARK.format("a"))
    project.write("library.py", "FACTOR = 1")
    write_model(project, 0.01)
    options = [ONE_RANK, "ranking", "--rootdir=ranking"]
    project.run(*options, "--recbench-update", "--recbench-gate=counters")
    project.commit()
    write_model(project, 0.012)
    project.run(*options).assert_endings({"test_a": ("failure", "10.0 ms → 12.0 ms")})


def test_a_commit_that_no_longer_runs_leaves_the_time_unchecked(uncommitted):
    write_model(uncommitted, 0.01, "import a_library_that_is_gone")
    move_to_another_machine(uncommitted)
    uncommitted.commit()
    write_model(uncommitted, 0.01)
    run = uncommitted.run(*ONLY_A)
    assert (run.status, run.verdicts()) == (1, {"test_a": "incomparable"})
    assert "a_library_that_is_gone" in step_time(run)["detail"][0]


def test_removing_a_file_that_the_benchmark_looked_for_is_a_change(elsewhere):
    elsewhere.write("fast", "")
    write_model(elsewhere, "0.01 if __import__('os').path.exists('fast') else 0.02")
    elsewhere.run(*ONLY_A, "--recbench-update", "--recbench-gate=counters")
    elsewhere.commit()
    (elsewhere.path / "fast").unlink()
    elsewhere.run(*ONLY_A).assert_endings({"test_a": ("failure", "10.0 ms → 20.0 ms")})
