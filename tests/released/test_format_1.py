"""A user's project as the first release left it. Its files are never regenerated or edited."""

import json
import shutil
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "format-1"
TESTS = ["test_train[table_wise]", "test_train[row_wise]", "test_collective", "test_own"]
STRICT = ["-p", "recbench", "--recbench-strict"]


@pytest.fixture
def released(project):
    project.path.joinpath("tox.ini").unlink()
    project.warm_servers = None
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    return project


def move_timings_to(project, platform):
    """Timings are compared only on the machine that they were taken on."""
    (path,) = project.path.glob("baselines/timings/cpu-*.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "platform": platform}))


def test_its_tests_pass_and_a_strict_run_needs_an_update(released):
    counters, before = ["--recbench-cpus=2", "--recbench-gate=counters"], released.baselines()
    run = released.run("-p", "recbench", *counters)
    assert (run.status, list(run.results)) == (0, TESTS)
    assert run.results["test_own"]["metrics"]["collective_calls"]["verdict"] == "unchanged"
    assert "--recbench-update replaces it" in run.text
    assert released.baselines() == before
    assert released.run(*STRICT, *counters, "-k", "own").status == 1
    released.run(*STRICT, *counters, "-k", "own", "--recbench-update")
    run = released.run(*STRICT, *counters, "-k", "own")
    assert (run.status, run.verdicts()) == (0, {"test_own": "unchanged"})


def test_its_counters_catch_an_extra_collective(released):
    source = (released.path / "test_released.py").read_text()
    source = source.replace("time.sleep(0.01)", "dist.barrier()").replace("== 1", "== 2")
    released.write("test_released.py", source)
    run = released.run(*STRICT, "--recbench-cpus=2", "--recbench-gate=counters", "-k", "own")
    assert "regressed: collective_calls 1 → 2" in run.messages["test_own"]


def test_its_simulated_baselines_are_kept_and_their_counters_gate(released):
    before = released.baselines()
    run = released.run(*STRICT, "-k", "train", "--gpus=16", "--recbench-simulate=h100")
    assert run.verdicts() == dict.fromkeys(TESTS[:2], "unchanged"), run
    assert "peak_memory not gated" in run.text
    assert released.baselines() == before


def test_its_timings_are_shown_and_not_compared(released):
    options = ["-p", "recbench", "--recbench-cpus=2", "-k", "own", "--recbench-budget=0.5"]
    here = released.run(*options, "--recbench-gate=counters").results["test_own"]["platform"]
    move_timings_to(released, here)
    result = released.run(*options, "--recbench-gate=none").results["test_own"]
    assert result["metrics"]["step_time"]["baseline"] == 0.01465
    assert result["metrics"]["step_time"]["verdict"] == "incomparable"


def test_its_traces_replay(released):
    released.write(
        "test_replay.py",
        """
        import pathlib, pytest
        @pytest.mark.recbench(trace=sorted(pathlib.Path("traces").glob("*.json")))
        def test_replay(recbench, replay):
            assert recbench(replay).counters["collective_calls"] >= 1
        """,
    )
    run = released.run("-p", "recbench", "test_replay.py", "--recbench-gate=counters")
    assert list(run.outcomes.values()) == ["passed"] * 4, run


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("show baselines", "test_train[row_wise]"),
        ("show simulated.json", "16 × simulated h100"),
        ("compare report.json report.json", "test_collective"),
        ("compare baselines simulated.json", "2 unchanged"),
        ("accept report.json", "test_released.py::test_own: "),
        ("report report.json --html page.html", "wrote page.html"),
        ("history history", "series changed, in 1 run"),
    ],
)
def test_commands_open_its_files(released, command, printed):
    done = released.pytester.run(
        sys.executable, "-m", "pytest_recbench", *command.split(), timeout=300
    )
    assert done.ret == 0
    assert printed in done.stdout.str()
