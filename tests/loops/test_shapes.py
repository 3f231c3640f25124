import re
import subprocess
import sys

import pytest

PLAIN = ["test_plain", "test_as_a_module", "test_workers", "test_named_in_a_script"]


@pytest.fixture(scope="module")
def run(with_programs):
    return with_programs("shapes").run("--recbench-gate=counters", "--recbench-update")


def test_each_loop_is_measured_and_then_unwound(run):
    run.assert_endings({})
    assert run.results.keys() == run.outcomes.keys()


def test_counters_repeat_whatever_the_epochs(run):
    assert run.unstable() == {}


@pytest.mark.parametrize(
    ("test", "ending"),
    [
        ("test_plain", "Adam.step()"),
        ("test_named_in_a_script", "train_step()"),
        ("test_from_settings", "train_step()"),
        ("test_trainer", "WrappedOptimizer.step()"),
        ("test_bound_method", "Task.training_step()"),
        ("test_inherited_method", "Task.training_step()"),
        ("test_tick_after_three_updates", "pytest_recbench.tick()"),
        ("test_iterate", "the body of the loop"),
    ],
)
def test_the_report_says_what_ends_a_step(run, test, ending):
    assert run.results[test]["step_ends_with"] == ending
    assert re.search(rf"{test}\b.*: a step ends with {re.escape(ending)}", run.text)


@pytest.mark.parametrize("test", [*PLAIN, "test_accumulating", "test_trainer", "test_bound_method"])
def test_a_step_is_one_round_of_the_loop(run, test):
    assert run.value(test, "collective_calls") == 1


def test_a_step_has_the_same_work_wherever_it_is_cut(run):
    # If a worker's memory varies, the count goes on, and takes in an epoch's evaluation.
    flops = [run.results[test]["metrics"]["flops"] for test in PLAIN]
    assert len({min(one["by_pass"] or [one["value"]]) for one in flops}) == 1


def test_a_step_holds_all_the_batches_that_it_accumulates(run):
    assert run.value("test_accumulating", "flops") == 3 * run.value("test_plain", "flops")


def test_a_tick_overrides_the_optimizer(run):
    assert run.value("test_tick_after_three_updates", "collective_calls") == 3


@pytest.mark.parametrize(("case", "calls"), [("7-0", 8 / 7), ("7-3", 8 / 7), ("20-0", 21 / 20)])
def test_work_in_every_few_steps_counts_at_its_rate(run, case, calls):
    assert run.value(f"test_now_and_then[{case}]", "collective_calls") == calls


def test_rare_work_makes_a_counter_a_sample(run):
    calls = run.results["test_now_and_then[50-20]"]["metrics"]["collective_calls"]
    assert set(calls["by_pass"]) == {1, 2}


def test_settings_describe_a_script(run):
    result = run.results["test_from_settings"]
    assert (result["samples"], result["settings"]) == (16, {"args": ["--accumulate", "2"]})


def test_a_tick_does_nothing_outside_a_benchmark():
    code = "import sys, pytest_recbench as r; r.tick(); print({'torch', 'pytest'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "set()\n"


@pytest.fixture(scope="module")
def changed(run, with_programs):
    project = with_programs()
    project.continue_from(run)
    for name in ("plain.py", "trainer.py"):
        added = "dist.all_reduce(torch.ones(1))"
        project.write(name, project.read(name).replace("assert loss is not None", added))
    tests = [f"test_it.py::{name}" for name in ("test_plain", "test_trainer", "test_iterate")]
    return project.run("--recbench-gate=counters", "--recbench-strict", *tests)


@pytest.mark.parametrize(("test", "file"), [("test_plain", "plain"), ("test_trainer", "trainer")])
def test_an_all_reduce_added_to_the_real_loop_fails_with_its_line(changed, test, file):
    lines = changed.project.read(f"{file}.py").splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "# in the loop" in line)
    changed.assert_ending(test, "failure", f"{file}.py:{number}")
    assert "collective_calls" in changed.results[test]["failing"]


def test_an_unchanged_loop_passes_strict(changed):
    assert changed.outcomes["test_iterate"] == "passed"
