"""What belongs to a job besides its step: its heap, threads, imports, children and set-up."""

import pytest

SOURCE = """
import gc, os, time, pytest
if "RANK" in os.environ: import torch
from switch import CHANGED
from virtual_time import clock

pytestmark = pytest.mark.recbench(budget=0.4)

def test_heap(recbench, clock):
    assert gc.get_freeze_count() == 0
    assert gc.isenabled() and gc.get_threshold()[1] == 10
    recbench(lambda: clock.spend(0.01))

@pytest.mark.recbench(gate="step_time")
def test_threads(recbench, clock):
    torch.set_num_threads(3 if CHANGED else 1)
    recbench(lambda: clock.spend(0.01 * torch.get_num_threads()))

@pytest.mark.recbench(gate="peak_memory", tolerance={"peak_memory": "15%"})
def test_worker(recbench, clock):
    class Vocabulary(torch.utils.data.IterableDataset):
        def __iter__(self):
            table = b"x" * (2**28 if CHANGED else 1)
            while True: yield len(table)
    batches = iter(torch.utils.data.DataLoader(Vocabulary(), batch_size=None, num_workers=1))
    recbench(lambda: (next(batches), clock.spend(0.01)))

@pytest.mark.recbench(gate="setup_time")
def test_slow_first_step(recbench, clock):
    times = iter([900 if CHANGED else 300])
    recbench(lambda: clock.spend(next(times, 0.01)))

@pytest.mark.recbench(gate="setup_time")
def test_slow_setup(recbench, clock, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + clock.now)
    clock.spend(300 + 900 * CHANGED)
    recbench(lambda: clock.spend(0.01))

@pytest.mark.recbench(gate="peak_memory", tolerance={"peak_memory": "15%"})
def test_table(recbench, clock):
    kept = b"x" * 2**26
    table = b"x" * (2**28 * CHANGED)
    recbench(lambda: clock.spend(0.01))

@pytest.mark.recbench(gate="step_time")
def test_waiting(recbench, clock):
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True: yield clock.spend(0.03) or 1
    batches = iter(torch.utils.data.DataLoader(Slow(), batch_size=None))
    recbench(lambda: (next(batches), clock.spend(0.01)))
"""
IMPORTING = """
import pytest, lookup
from virtual_time import clock

@pytest.mark.recbench(gate="peak_memory", tolerance={"peak_memory": "15%"}, budget=0.4)
def test_import(recbench, clock):
    recbench(lambda: clock.spend(0.01))
"""


LOOKUP = "import switch\nTABLE = b'x' * (2**28 * switch.CHANGED)"


@pytest.fixture(scope="module")
def changed(new_project):
    project = new_project()
    project.write("test_it.py", SOURCE)
    project.write("test_second.py", IMPORTING)
    # It is this file, collected first, that really loads the module.
    project.write("test_a_first.py", "import lookup\ndef test_other(process_group): pass")
    project.write("lookup.py", LOOKUP)
    project.write("switch.py", "CHANGED = False")
    assert project.run("--recbench-update", "-k", "not heap").status == 0
    project.write("switch.py", "CHANGED = True")
    return project.run()


def test_the_collector_sees_the_whole_heap_when_steps_are_timed(changed):
    assert changed.outcomes["test_heap"] == "passed"


def test_a_thread_count_that_the_code_sets_is_its_own_doing(changed):
    assert changed.verdicts()["test_threads"] == "regressed"
    why = changed.results["test_threads"]["diagnosis"][0]
    assert "thread count on each rank changed: 1 → 3" in why


def test_a_loader_workers_memory_counts(changed):
    assert changed.results["test_worker"]["failing"] == ["peak_memory"]
    assert "child processes" in changed.results["test_worker"]["diagnosis"][0]


def test_what_the_set_up_takes_counts(changed):
    assert changed.results["test_table"]["failing"] == ["peak_memory"]
    assert changed.results["test_slow_setup"]["failing"] == ["setup_time"]


def test_memory_at_import_counts_for_the_tests_that_import_it(changed):
    assert changed.results["test_import"]["failing"] == ["peak_memory"]
    assert changed.results["test_import"]["diagnosis"][0].startswith("importing lookup.py takes 25")


def test_memory_at_import_is_left_out_for_other_tests(changed):
    assert changed.results["test_waiting"]["metrics"]["peak_memory"]["verdict"] != "regressed"


def test_the_first_step_is_part_of_the_set_up(changed):
    assert changed.results["test_slow_first_step"]["failing"] == ["setup_time"]


def test_the_wait_for_data_is_reported(changed):
    assert changed.value("test_waiting", "data_wait") == pytest.approx(0.03, rel=0.01)
