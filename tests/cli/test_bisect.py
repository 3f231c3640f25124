import contextlib
import io
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import wait_for

from pytest_recbench.cli.bisect import first_bad
from pytest_recbench.cli.main import main


@given(st.integers(1, 16), st.sets(st.integers(1, 15), max_size=4))
def test_the_search_brackets_the_guilty_commit_around_those_that_cannot_run(guilty, broken):
    asked = []

    def is_bad(index):
        asked.append(index)
        return None if index in broken else index >= guilty

    low, high = first_bad(17, is_bad)
    assert low < guilty <= high
    assert set(range(low + 1, high)) <= broken
    assert len(asked) <= 4 + 2 * len(broken)


TESTS = """
import pytest, model
from virtual_time import clock

@pytest.mark.recbench(world_size=1, budget=0.1)
def test_a(recbench, clock):
    recbench(lambda: clock.spend(model.SECONDS))
"""


def files_of(project):
    return {path: path.read_bytes() for path in project.path.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def bisection(new_project):
    project = new_project()
    project.write("test_it.py", TESTS)
    for seconds in (0.01, 0.01, 0.013, 0.013):
        project.write("model.py", f"SECONDS = {seconds}")
        project.commit()
    project.write("model.py", "SECONDS = 0.001  # not committed")

    before = files_of(project)
    with project.entered(), contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["bisect", "HEAD~3", "HEAD", "test_it.py", "-k", "test_a"])
    return SimpleNamespace(project=project, before=before, status=status, output=output.getvalue())


def test_bisection_finds_the_first_bad_commit(bisection):
    guilty = bisection.project.git("rev-parse", "--short=12", "HEAD~1").strip()
    assert bisection.status == 0
    assert f"The first bad commit is {guilty}" in bisection.output


def test_bisection_shows_what_that_commit_changed(bisection):
    assert "10.0 ms → 13.0 ms" in bisection.output.partition("first bad")[2]


def test_bisection_goes_on_to_the_hunk(bisection):
    assert "cause: model.py:1 (undoing it restores step_time" in bisection.output


def test_bisection_leaves_the_checkout_alone(bisection):
    assert files_of(bisection.project) == bisection.before


def test_a_slowdown_that_is_older_than_the_benchmark_is_found(new_project, capsys):
    project = new_project()
    for seconds in (0.01, 0.013, 0.013):
        project.write("model.py", f"SECONDS = {seconds}")
        project.commit()
    project.write("test_it.py", TESTS)
    with project.entered():
        status = main(["bisect", "HEAD~2", "HEAD", "test_it.py", "--recbench-tests", "current"])
    guilty = project.git("rev-parse", "--short=12", "HEAD~1").strip()
    assert f"The first bad commit is {guilty}" in capsys.readouterr().out
    assert status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HEAD", "HEAD~1"], "give the good one first"),
        (["nowhere", "HEAD"], "git knows no commit"),
        (["HEAD~1", "HEAD", "--metric=step_tim"], "did you mean 'step_time'"),
    ],
)
def test_bad_arguments(project, capsys, arguments, message):
    project.commit()
    project.commit()
    assert main(["bisect", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_bisection_leaves_nothing(project, tmp_path_factory, number):
    temporary, started = tmp_path_factory.mktemp("t"), tmp_path_factory.mktemp("s") / "started"
    body = f"open({str(started)!r}, 'w'); time.sleep(600)"
    project.write("test_it.py", f"import time\ndef test_a(recbench): {body}")
    project.commit()
    project.commit()
    command = [sys.executable, "-m", "pytest_recbench", "bisect", "HEAD~", "HEAD"]
    environment = {**project.importing_environment(), "TMPDIR": str(temporary)}
    with subprocess.Popen(
        command, cwd=project.path, env=environment, stderr=subprocess.PIPE
    ) as run:
        wait_for(started.exists)
        processes = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(number)
        errors = run.communicate(timeout=300)[1]
    assert (run.returncode, errors) == (130, b"recbench: interrupted\n")
    assert psutil.wait_procs(processes, timeout=60)[1] == []
    assert list(temporary.glob("recbench-*")) == []
