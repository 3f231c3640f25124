"""A user's project as the second release left it. Its files are never regenerated or edited."""

import json
import shutil
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "format-2"
OPTIONS = ["-p", "recbench", "--recbench-strict"]


@pytest.fixture
def released(project):
    project.path.joinpath("tox.ini").unlink()
    shutil.copytree(RELEASED, project.path, dirs_exist_ok=True)
    return project


def test_its_counters_gate(released):
    before = released.baselines()
    run = released.run(*OPTIONS, "--recbench-cpus=2", "--recbench-gate=counters")
    assert (run.status, list(run.verdicts().values())) == (0, ["unchanged"] * 5), run
    assert released.baselines() == before


def test_its_simulated_counters_gate_at_once_and_its_predictions_after_an_update(released):
    options = [*OPTIONS, "-k", "test_train", "--gpus=16", "--recbench-simulate=h100"]

    def gated():
        run = released.run(*options)
        assert (run.status, run.verdicts()) == (0, {"test_train": "unchanged"}), run
        return {name for name, one in run.results["test_train"]["metrics"].items() if one["gated"]}

    assert gated() == {"collective_calls", "collective_bytes", "plan"}
    released.run(*options, "--recbench-update")
    assert gated() == {"collective_calls", "collective_bytes", "plan", "peak_memory"}


def test_its_timings_catch_a_sixfold_slowdown(released):
    options = ["-p", "recbench", "--recbench-cpus=2", "-k", "own", "--recbench-budget=1"]
    here = released.run(*options, "--recbench-gate=counters").results["test_own"]["platform"]
    (path,) = released.path.glob("baselines/timings/cpu-x2-*.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "platform": here}))
    slower = released.read("test_released.py").replace("time.sleep(0.01)", "time.sleep(0.06)")
    released.write("test_released.py", slower)
    released.run(*options).assert_ending("test_own", "failure", "regressed: step_time")


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("show baselines", "test_own"),
        ("compare report.json report.json", "test_variants"),
        ("accept report.json", "test_released.py::test_own: "),
        ("report report.json --html page.html", "wrote page.html"),
        ("history history", "in 1 run"),
    ],
)
def test_commands_open_its_files(released, command, printed):
    status, output = released.execute(sys.executable, "-m", "pytest_recbench", *command.split())
    assert (status, printed in output) == (0, True)
