"""Naming the hunk that caused a failure, through real git and real ranks."""

import re
import sys

import pytest

ONE_RANK = "--recbench-cpus=1"
COUNTERS = [ONE_RANK, "--recbench-gate=counters"]
PAIRED = "--recbench-against=HEAD"
TEST = """
import pytest, model
from virtual_time import clock
@pytest.mark.recbench(gate={gate!r})
def test_a(recbench, clock):
    recbench(lambda: model.step(clock))
"""
MODEL = """\
import json, os, torch
CONFIG = json.load(open(os.path.join(os.path.dirname(__file__), "config.json")))
x = torch.ones(1)
def step(clock):
    clock.spend(0.01)
    for _ in range(CONFIG["reads"] + int(os.environ.get("READS", 0))):
        x.item()
    return None
"""
CONFIG = '{{\n"name": "{}",\n"seed": 1,\n"reads": {}\n}}\n'.format


def padding(hunks, value):
    return "".join(f"pass\nSETTING_{n} = {value}\n" for n in range(hunks))


def committed(project, gate=("host_reads",), hunks=12):
    project.write("test_it.py", TEST.format(gate=list(gate)))
    project.write("model.py", MODEL + padding(hunks, 1))
    project.write("config.json", CONFIG("old", 1))
    project.commit()
    return project


def named(run, test="test_a"):
    found = run.results[test]["culprits"]
    return [(one["path"], one["line"], one["confirmed"]) for one in found]


@pytest.fixture(scope="module")
def in_config(new_project):
    """The cost shows in model.py, which has 28 harmless hunks."""
    project = committed(new_project(), hunks=28)
    assert project.run(*COUNTERS, "--recbench-update").status == 0
    project.commit()
    project.write("model.py", MODEL + padding(28, 2))
    project.write("config.json", CONFIG("new", 3))
    before = project.git("diff")
    forms = ["--recbench-markdown=../in_config.md", "--recbench-html=../in_config.html"]
    run = project.run(*COUNTERS, *forms, "--recbench-budget=0.001")
    assert (project.git("diff"), project.git("status", "--short").count("\n")) == (before, 2)
    return run


def test_a_value_in_a_config_file_is_named_among_30_hunks_within_8_runs(in_config):
    assert named(in_config) == [("config.json", 4, True)]
    search = in_config.results["test_a"]["search"]
    assert (search["hunks"], search["runs"] <= 8) == (30, True)


def test_the_failure_leads_with_the_hunk_and_fits_in_12_lines(in_config):
    lines = in_config.messages["test_a"].splitlines()
    assert lines[:3] == [
        "cause: config.json:4 (undoing it restores host_reads 3 → 1, 100% of the regression)",
        '    - "reads": 1',
        '    + "reads": 3',
    ]
    assert lines[3].startswith("effect: a host read: item (+2 reads")
    assert len(lines) <= 12


def test_the_comment_the_page_and_the_pull_request_show_the_hunk(in_config):
    project = in_config.project
    assert "```diff\ncause: config.json:4" in project.read("../in_config.md")
    assert '\n+ "reads": 3\n' in project.read("../in_config.md")
    assert "+ &#34;reads&#34;: 3" in project.read("../in_config.html")
    command = ["-m", "pytest_recbench", "report", "report.json", "--annotations"]
    status, text = project.execute(sys.executable, *command)
    assert status == 0
    assert text.startswith("::error file=config.json,line=4,title=recbench::test_it.py::test_a: ")
    assert "100%25 of" in text


def test_two_causes_get_their_shares_and_their_credentials_are_masked(project):
    committed(project, hunks=2)
    read = "    x.item(); api_key = 'hunter2hunter2'\n    return None"
    project.write("model.py", MODEL.replace("    return None", read) + padding(2, 2))
    project.write("config.json", CONFIG("old", 4))
    run = project.run(*COUNTERS, PAIRED, "--recbench-budget=200")
    assert named(run) == [("config.json", 4, True), ("model.py", 8, True)]
    assert [one["share"] for one in run.results["test_a"]["culprits"]] == [0.75, 0.25]
    assert "hunter2" not in run.text + project.read("report.json")
    assert len(run.messages["test_a"].splitlines()) <= 12


def test_time_confirms_its_own_cause_and_not_a_hunk_that_only_moves_a_counter(project):
    committed(project, ["step_time"], hunks=0)
    slower = MODEL.replace("0.01", "0.015").replace("return None", "return [x + 1, x + 2]")
    project.write("model.py", slower)
    run = project.run(ONE_RANK, PAIRED, "--recbench-budget=200")
    assert named(run) == [("model.py", 5, True)]
    assert "restores step_time 15.0 ms → 10.0 ms, 100% of" in run.messages["test_a"]


def test_a_peak_of_memory_that_only_later_steps_reach_is_traced(project):
    committed(project, ["peak_memory"], hunks=0)
    late = "    steps.append(len(steps) % 30 == 29 and len(b'x' * SIZE))\n    return None"
    source = MODEL.replace("    return None", late) + "steps = []\nSIZE = {}\n"
    project.write("model.py", source.format(1))
    project.commit()
    project.write("model.py", source.format(2**28))
    assert named(project.run(ONE_RANK, PAIRED)) == [("model.py", 11, True)]


def test_each_of_two_failing_benchmarks_gets_its_own_cause(project):
    other = "import torch\nREADS = {}\ndef test_b(recbench):\n"
    other += "    recbench(lambda: [torch.ones(1).item() for _ in range(READS)])\n"
    project.write("test_other.py", other.format(1))
    committed(project, hunks=0)
    project.write("test_other.py", other.format(3))
    project.write("config.json", CONFIG("old", 3))
    run = project.run(*COUNTERS, PAIRED)
    assert named(run) == [("config.json", 4, True)]
    assert named(run, "test_b") == [("test_other.py", 2, True)]


def test_a_renamed_function_and_its_caller_are_undone_together(project):
    committed(project, hunks=0)
    renamed = MODEL.replace("def step(clock):", "def train(clock):\n    x.item()")
    project.write("model.py", renamed)
    project.write("test_it.py", project.read("test_it.py").replace("model.step", "model.train"))
    run = project.run(*COUNTERS, PAIRED, "--recbench-budget=200")
    assert named(run) == [("model.py", 4, True), ("test_it.py", 6, True)]
    assert "undoing them together restores" in run.messages["test_a"]


def test_a_hunk_is_found_in_a_module_that_the_change_renames(project):
    committed(project, hunks=3)
    project.git("mv", "model.py", "network.py")
    slower = MODEL.replace("    return None", "    x.item()\n    return None")
    project.write("network.py", slower + padding(3, 2))
    project.write("test_it.py", project.read("test_it.py").replace("model", "network"))
    run = project.run(*COUNTERS, PAIRED, "--recbench-budget=200")
    assert named(run) == [("network.py", 8, True)]


def test_a_deleted_line_is_found_in_a_file_saved_with_crlf_and_a_bom(project):
    committed(project, hunks=0)
    fast = MODEL.replace("    for _", "    if x is not None: return\n    for _") + padding(3, 1)
    path = project.path / "model.py"
    path.write_text(fast, encoding="utf-8-sig", newline="\r\n")
    project.commit()
    path.write_text(MODEL + padding(3, 2).rstrip(), encoding="utf-8-sig", newline="\r\n")
    run = project.run(*COUNTERS, PAIRED, "--recbench-budget=200")
    assert named(run) == [("model.py", 6, True)]
    assert "\n    - if x is not None: return\n" in run.messages["test_a"]


def test_a_copy_that_cannot_run_says_why(project):
    committed(project, hunks=0)
    project.write("model.py", MODEL + "os.listdir('.git')\n")
    project.commit()
    project.write("config.json", CONFIG("old", 3))
    assert project.run(*COUNTERS, "--recbench-update").status == 0
    project.commit()
    project.write("config.json", CONFIG("old", 5))
    run = project.run(*COUNTERS)
    assert named(run) == [("config.json", 4, False)]
    assert "the copy failed: rank 0 could not collect" in run.messages["test_a"]


def test_a_cause_outside_the_diff_is_said_to_be_so_with_uncommitted_baselines(project, monkeypatch):
    committed(project, hunks=1)
    assert project.run(*COUNTERS, "--recbench-update").status == 0
    project.write("model.py", MODEL + padding(1, 2))
    monkeypatch.setenv("READS", "2")
    run = project.run(*COUNTERS)
    assert named(run) == []
    assert re.search(r"the cause is not in the diff from \w{12} \(undoing its 1 hunk", run.text)
    assert "; look at variables, data" in run.messages["test_a"]


def test_a_regression_that_copies_lack_confirms_nothing(project):
    committed(project, hunks=0)
    project.write("model.py", MODEL.replace("None", "x.item() if os.path.isdir('.git') else None"))
    run = project.run(*COUNTERS, PAIRED)
    assert (run.outcomes["test_a"], named(run)) == ("failure", [])


def test_the_search_takes_whole_runs_after_a_verdict_that_spent_the_budget(project):
    """A prefetch queue hides the slowdown for the first steps, so a short run would miss it."""
    source = """
import itertools, time
from virtual_time import clock
def test_a(recbench, clock):
    time.sleep(0.6)
    steps = itertools.count()
    recbench(lambda: clock.spend(0.004 if next(steps) < 10 else {}))
"""
    project.write("test_it.py", source.format(0.004))
    project.commit()
    project.write("test_it.py", source.format(0.007))
    run = project.run(ONE_RANK, PAIRED, "--recbench-budget=2")
    assert run.results["test_a"]["measuring_time"] > 2
    assert [confirmed for *_, confirmed in named(run)] == [True]


def test_2000_hunks_end_with_the_budget_and_name_an_unmeasured_suspect(project):
    committed(project, hunks=2000)
    project.write("model.py", MODEL + padding(2000, 2))
    project.write("config.json", CONFIG("old", 3))
    run = project.run(*COUNTERS, PAIRED, "--recbench-budget=0.001")
    assert run.results["test_a"]["search"]["runs"] == 8
    assert [confirmed for *_, confirmed in named(run)] == [False]
    assert re.search(
        r"likeliest of \d+ hunks \(a guess, as the budget ended", run.messages["test_a"]
    )


@pytest.mark.parametrize("option", ["--recbench-culprits=off", "--recbench-allow=test_it.py::*"])
def test_nothing_is_undone_if_that_is_off_or_the_change_is_allowed(project, option):
    committed(project, hunks=0)
    project.write("config.json", CONFIG("old", 3))
    result = project.run(*COUNTERS, PAIRED, option).results["test_a"]
    assert (result["verdict"], result["search"]) == ("regressed", None)
