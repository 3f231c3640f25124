"""The ways in which a benchmark can slip out of a run, tried on real ranks in one shared run."""

import csv

import pytest

COUNTERS = ["--recbench-cpus=1", "--recbench-gate=counters"]
STRICT = [*COUNTERS, "--recbench-strict"]
SOURCE = """
import concurrent.futures, itertools, os, pytest
if "RANK" in os.environ: import torch, torch.distributed as dist
AFTER = {after}

def test_kept(recbench): recbench(int)

@pytest.mark.skipif(AFTER, reason="not today")
def test_skipif(recbench): recbench(int)

@pytest.mark.xfail(AFTER, reason="known")
def test_xfail(recbench): recbench(lambda: AFTER and torch.ones(9).sum().item())

@pytest.mark.recbench(device="cuda" if AFTER else "cpu")
def test_device(recbench): recbench(int)

def test_skips_late(recbench):
    recbench(int)
    if AFTER: pytest.skip("on second thoughts")

@pytest.mark.skipif(AFTER, reason="not today")
def test_deselected(recbench): recbench(int)

def test_third_step(recbench):
    steps = itertools.count()
    recbench(lambda: AFTER and next(steps) % 3 == 0 and dist.all_reduce(torch.ones(1)))

def test_no_backward(recbench):
    weight = torch.ones(9, requires_grad=True)
    def step():
        loss = (weight * weight).sum()
        if not AFTER: loss.backward()
    recbench(step)

def test_async(recbench):
    async def step(): pass
    recbench(step if AFTER else int)

def test_generator(recbench):
    def step(): yield
    recbench(lambda: AFTER and step())

def test_thread(recbench):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        recbench(lambda: AFTER and pool.submit(torch.ones, 9).result())

@pytest.mark.recbench(batch_size=[1, 2])
def test_sweep(recbench): recbench(int)
"""
PLAIN = "def test_it(recbench): recbench(int)\n"


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    project.write("test_it.py", SOURCE.format(after=False))
    project.write("test_import.py", PLAIN)
    project.write("test_ignored.py", PLAIN)
    return project.run(*COUNTERS, "--recbench-update")


@pytest.fixture(scope="module")
def run(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    project.write("test_it.py", SOURCE.format(after=True))
    project.write("test_import.py", "import pytest\npytest.importorskip('no_such_module')")
    project.write("conftest.py", "collect_ignore = ['test_ignored.py']")
    forms = [f"--recbench-{form}=r.{form}" for form in ("markdown", "html", "csv")]
    return project.run(*COUNTERS, *forms, "-k", "not deselected")


@pytest.fixture
def project(project, run):
    project.continue_from(run)
    return project


MISSING = {
    "test_it.py::test_skipif": "not today",
    "test_it.py::test_xfail": "xfailed",
    "test_it.py::test_device": "device='cuda'",
    "test_it.py::test_skips_late": "on second thoughts",
    "test_import.py::test_it": "no_such_module",
    "test_ignored.py::test_it": "collect_ignore",
}


@pytest.mark.parametrize("test_id", MISSING)
def test_a_benchmark_that_slips_out_fails_the_run(run, test_id):
    missing = run.report["missing"][test_id]
    assert (missing["fails"], MISSING[test_id] in missing["reason"]) == (True, True)


def test_one_that_is_deselected_is_not_missing(run):
    assert run.report["missing"].keys() == MISSING.keys()


def test_every_report_lists_what_is_missing(run):
    pages = [run.project.read(f"r.{form}") for form in ("markdown", "html")]
    for text in (run.text, *pages):
        assert [test_id for test_id in MISSING if f"not checked: {test_id}" not in text] == []
    rows = csv.DictReader(run.project.read("r.csv").splitlines())
    assert {row["id"] for row in rows if row["unchecked"]} >= MISSING.keys()


@pytest.mark.parametrize(
    ("test", "text"),
    [
        ("test_third_step", "regressed: collective_calls"),
        ("test_no_backward", "work has vanished"),
        ("test_async", "calling it does not run its body"),
        ("test_generator", "calling it does not run its body"),
        ("test_thread", "only waits for another thread"),
    ],
)
def test_a_step_whose_work_cannot_be_compared_fails(run, test, text):
    run.assert_ending(test, "failure", text)


def test_a_sweep_that_is_never_read_fails_a_strict_run(project):
    run = project.run(*STRICT, "test_it.py::test_sweep")
    assert "test_sweep sweeps batch_size and never reads it" in "\n".join(run.report["errors"])


def test_a_failure_prints_commands_for_its_test_alone(run):
    message = run.messages["test_no_backward"]
    assert "recbench accept report.json --test test_it.py::test_no_backward" in message
    assert "--recbench-allow=test_it.py::test_no_backward" in message


SOME = ["test_it.py::test_kept", "test_it.py::test_skipif"]


def test_a_skip_alone_makes_a_run_exit_with_one_and_is_in_its_headline(project):
    run = project.run(*COUNTERS, *SOME)
    assert (run.status, "1 unchanged; 1 not checked" in run.text) == (1, True)


def test_benchmarks_that_are_skipped_on_request_are_not_missed(project):
    assert project.run(*COUNTERS, *SOME, "-p", "benchmark", "--benchmark-skip").status == 0


def test_an_allowed_skip_passes_and_can_be_pruned(project):
    run = project.run(*STRICT, *SOME, "--recbench-allow=test_skipif", "--recbench-prune")
    assert run.status == 0
    assert "test_it.py::test_skipif, from counters/cpu-x1.json" in run.text
    assert "test_skipif" not in project.baselines()["baselines/counters/cpu-x1.json"]


def test_a_run_that_stops_at_a_failure_is_not_finished(project):
    run = project.run(*COUNTERS, "-x", "test_it.py::test_async", "test_it.py::test_kept")
    assert (run.report["finished"], list(run.report["missing"])) == (False, SOME[:1])


def test_the_account_reaches_the_main_process_under_xdist(project):
    run = project.run(*STRICT, *SOME, "-p", "xdist", "-n", "1")
    assert (run.status, list(run.report["missing"])) == (1, SOME[1:])
