"""`make oldest` and `make newest` must be the two ends of what is promised."""

import re
import shutil
import subprocess
from importlib import metadata

import pytest
import yaml
from support.github import ROOT

from pytest_recbench.stack.packages import TORCHREC_FOR_TORCH

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


def commands_of(target):
    # Under `make test`, the outer make's variables must not reach this one.
    command = [shutil.which("make"), "--dry-run", target]
    environment = {"PATH": "/usr/bin:/bin"}
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=60)


@pytest.mark.parametrize(("target", "place"), [("oldest", 0), ("newest", -1)])
def test_the_targets_take_the_first_and_the_last_torch_that_the_doctor_knows(target, place):
    assert f"'torch=={list(TORCHREC_FOR_TORCH)[place]}.*'" in commands_of(target)


def test_the_oldest_has_the_lowest_pytest_that_is_allowed():
    lowest = re.search(r'"pytest>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    assert f" pytest=={lowest} " in commands_of("oldest")


def test_the_oldest_has_the_lowest_python_that_is_allowed():
    lowest = metadata.metadata("pytest-recbench")["Requires-Python"].removeprefix(">=")
    assert commands_of("oldest").startswith(f"python{lowest} ")


def test_the_workflow_sets_up_the_python_that_each_target_calls():
    workflow = yaml.safe_load((ROOT / ".github/workflows/test.yml").read_text())
    matrix = workflow["jobs"]["versions"]["strategy"]["matrix"]["include"]
    called = {end: commands_of(end).split()[0] for end in ("oldest", "newest")}
    assert {one["end"]: f"python{one['python']}" for one in matrix} == called
