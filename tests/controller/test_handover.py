"""A fresh group of ranks starts while the last one exits."""

import pytest

CONFTEST = """
import os, time
from pathlib import Path
from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.starter import GroupStarter

def note(event):
    with open("events", "a") as events:
        print(event, file=events)

def seen(event):
    return Path("events").read_text().split().count(event)

if "RANK" in os.environ:
    note("import")

    def pytest_unconfigure():
        deadline = time.monotonic() + 8
        while seen("join") < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        note("exit")
else:
    join = GroupStarter._join

    def noted(*arguments):
        taken = os.path.exists("exclusive") and os.path.exists("events") and not seen("exit")
        note("join")
        if taken:
            raise RanksError("failed", "the device is busy")
        return join(*arguments)

    GroupStarter._join = noted
"""


@pytest.fixture
def update(project):
    project.write("conftest.py", CONFTEST)
    project.write("test_it.py", "def test_it(recbench):\n    recbench(lambda: None)\n")
    return lambda: project.run("--recbench-cpus=1", "--recbench-gate=counters", "--recbench-update")


def test_the_next_group_starts_before_the_last_has_gone_and_imports_after(project, update):
    update().assert_endings({})
    assert project.read("events").split() == ["join", "import", "join", "exit", "import", "exit"]


def test_a_start_that_needs_what_the_last_group_holds_is_made_again(project, update):
    project.write("exclusive", "")
    update().assert_endings({})
    assert project.read("events").split()[2:] == ["join", "exit", "join", "import", "exit"]
