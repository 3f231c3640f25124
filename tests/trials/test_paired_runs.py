"""Pairing with a revision, through real git and real ranks."""

from types import SimpleNamespace

import pytest

COUNTERS = ["--recbench-against=HEAD", "--recbench-gate=counters"]
USES_MODEL = "from shop import model\ndef test_a(recbench): recbench(model.step)\n"
BENCHMARK = "def test_{}(recbench): {}; recbench(int)\n".format
TIMED = """
import os, pytest
from virtual_time import clock
@pytest.mark.recbench(gate="step_time", budget=1, tolerance="20%")
def test_a(recbench, clock):
    def note(event):
        with open(os.environ["EVENTS"], "a") as file:
            file.write(event * (recbench.rank == 0))
    note("(")
    recbench(lambda: clock.spend({}))
    note(")")
"""


def git_state(project):
    commands = [
        "status --porcelain",
        "stash list",
        "worktree list",
        "for-each-ref",
        "ls-files --stage",
    ]
    return [project.git(*command.split()) for command in commands]


@pytest.fixture(scope="module", params=["live", "sequential"])
def slowed(new_project, tmp_path_factory, request):
    """A slowdown that is staged, with another in the stash."""
    project, events = new_project(), tmp_path_factory.mktemp("paired") / "events"
    project.environment["EVENTS"] = str(events)
    project.write("test_it.py", TIMED.format(0.01))
    project.write(".gitattributes", "test_it.py export-ignore")
    project.commit()
    project.write("test_it.py", TIMED.format(0.02))
    project.git("stash", "-q")
    project.write("test_it.py", TIMED.format(0.03))
    project.git("add", "test_it.py")

    before = git_state(project)
    run = project.run("--recbench-against=HEAD", f"--recbench-pairing={request.param}")
    return SimpleNamespace(run=run, pairing=request.param, before=before, events=events)


def test_a_slowdown_inside_a_test_file_is_caught(slowed):
    assert "regressed: step_time 10.0 ms → 30.0 ms" in slowed.run.messages["test_a"]


def test_pairing_leaves_the_repository_alone(slowed):
    assert git_state(slowed.run.project) == slowed.before


def test_both_sides_are_alive_at_once_in_live_pairing_only(slowed):
    assert ("((" in slowed.events.read_text()) == (slowed.pairing == "live")


@pytest.fixture(scope="module")
def identical(new_project):
    project = new_project()
    project.write(".gitignore", "generated.py")
    project.write("generated.py", "")
    project.write(
        "test_it.py", BENCHMARK("broken", "1 / 0") + BENCHMARK("same", "import generated")
    )
    project.commit()
    return project.run(*COUNTERS, "-k", "same")


@pytest.fixture(scope="module")
def edited(new_project, identical):
    project = new_project()
    project.continue_from(identical)
    fixed = BENCHMARK("broken", "0") + BENCHMARK("same", "0") + BENCHMARK("added", "0")
    project.write("test_it.py", fixed)
    project.write("test_more.py", BENCHMARK("file", "0"))
    return project.run(*COUNTERS, "--recbench-strict", "--recbench-cpus=2")


def test_a_file_that_git_ignores_is_there_for_both_sides(identical):
    assert identical.verdicts() == {"test_same": "unchanged"}


def test_added_tests_are_new_and_one_that_was_broken_is_incomparable(edited):
    assert edited.verdicts() == {
        "test_broken": "incomparable",
        "test_same": "unchanged",
        "test_added": "new",
        "test_file": "new",
    }


def test_a_strict_run_fails_only_the_test_that_was_broken_and_shows_its_error(edited):
    assert list(edited.messages) == ["test_broken"]
    assert "failed at HEAD: rank" in edited.messages["test_broken"]
    assert "1 / 0" in edited.messages["test_broken"]


def test_an_unknown_revision_is_refused_even_if_it_looks_like_an_option(project):
    project.write("test_it.py", USES_MODEL)
    project.commit()
    project.commit()
    assert "git knows no commit '--help'" in project.run("--recbench-against=--help").text


def test_a_shallow_clone_says_how_to_fetch_the_revision(project, tmp_path):
    project.write("test_it.py", USES_MODEL)
    project.commit()
    project.commit()
    project.git("clone", "-q", "--depth=1", project.path.as_uri(), str(tmp_path / "shallow"))
    run = project.run(str(tmp_path / "shallow"), "--recbench-against=HEAD~1")
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "git fetch --unshallow" in run.text


THREADED = """import time, pytest
from concurrent.futures import ThreadPoolExecutor
from virtual_time import clock
def report(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until: pass
@pytest.mark.recbench(gate="step_time", budget=1)
def test_a(recbench, clock):
    with ThreadPoolExecutor(1) as pool:
        recbench(lambda: (pool.submit(report, {0}).result(), clock.spend(0.005 + {0})))
"""


def test_a_thread_that_does_more_is_given_as_the_cause(project):
    project.write("test_it.py", THREADED.format(0))
    project.commit()
    project.write("test_it.py", THREADED.format(0.01))
    diagnosis = project.run("--recbench-against=HEAD").results["test_a"]["diagnosis"]
    assert diagnosis[0].startswith("its other Python threads use")
