"""A slip on the command line, or a command that we suggest, costs the user nothing."""

import shlex
import sys

import pytest

from pytest_recbench.report.outputs import FORMS

PLAIN = "def test_plain(): pass\n"


@pytest.mark.parametrize(
    "arguments",
    [
        "--recbench-html test_y.py test_x.py",
        "--recbench-markdown README.md",
        "--recbench-csv data.csv",
        "--recbench-json baselines/counters/cpu-x2.json",
        "--recbench-json baselines/counters/new.json",
    ],
)
def test_a_report_replaces_no_other_file(project, arguments):
    files = {
        **dict.fromkeys(["test_x.py", "test_y.py"], PLAIN),
        "README.md": "# Ours",
        "data.csv": "id,label",
        "baselines/counters/cpu-x2.json": '{"format": 2, "kind": "counters", "benchmarks": {}}',
    }
    for name, text in files.items():
        project.write(name, text)
    run = project.run(*arguments.split())
    assert (run.status, arguments.split()[1] in run.text) == (pytest.ExitCode.USAGE_ERROR, True)
    assert {name: project.read(name) for name in files} == files


def test_a_report_replaces_an_earlier_one(project):
    project.write("test_x.py", PLAIN)
    options = [f"--recbench-{form}=out.{form}" for form in ("json", *FORMS)]
    assert [project.run(*options).status for _ in range(2)] == [0, 0]
    recbench = [sys.executable, "-m", "pytest_recbench"]
    assert project.execute(*recbench, "report", "out.json", "--html=out.html")[0] == 0
    project.write("ours.yaml", "a: 1")
    for command in (
        "report out.json --html test_x.py",
        "selftest --recbench-cpus=1 --json test_x.py",
        "calibrate out.json --output ours.yaml",
    ):
        status, output = project.execute(*recbench, *command.split())
        assert (status, "would overwrite" in output) == (2, True)


BENCHMARKS = """
import pytest
@pytest.mark.recbench(world_size=1, gate="ops")
@pytest.mark.parametrize("name", "ab")
def test_it(recbench, name):
    import torch
    recbench(lambda: [torch.ones(1) for _ in range({}[name])])
"""


def test_the_command_that_keeps_an_improvement_accepts_no_regression(project):
    options = ["--recbench-gate=counters", "--recbench-cpus=2"]
    project.write("test_one.py", BENCHMARKS.format({"a": 4, "b": 4}))
    project.write("test_two.py", BENCHMARKS.format({"a": 4, "b": 4}))
    project.run(*options, "--recbench-update")
    project.write("test_one.py", BENCHMARKS.format({"a": 2, "b": 8}))
    project.write("test_two.py", BENCHMARKS.format({"a": 2, "b": 2}))
    for selection in ([], ["-k", "not (one and [b])"]):
        line = project.run(*options, *selection).text.partition("the improvement: ")[2]
        words = shlex.split(line.partition("\n")[0])
        assert words[:4] == ["pytest", "test_one.py::test_it[a]", "test_two.py", "--recbench-cpus"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("script: a.py\ncycle: 1e9", "cycle='1e9': Input should be less than or equal to 10000"),
        (f"script: a.py\nargs: [{'1,' * 400_000}]", "the limit of 200,000 values"),
        (f"script: a.py\nargs: [{'1,' * 100_000}]", "at most 10000 items"),
        ("args: " + "[" * 400_000, " nest"),
        ("script: a.py\nwrites: [out/*.pt]", "no wildcard"),
    ],
    ids=["cycle", "values", "arguments", "depth", "wildcard"],
)
def test_what_is_beyond_a_limit_is_refused(project, text, message):
    project.write("bench_it.yaml", text)
    assert message in project.run().text


def test_a_cycle_beyond_the_limit_is_refused_in_python_too(project):
    project.write("test_it.py", "def test_it(recbench): recbench(int, cycle=10**9)")
    project.run().assert_ending("test_it", "failure", "the limit is 10,000")
