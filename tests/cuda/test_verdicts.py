"""Changes that must fail on a GPU, and circumstances that must not."""

from importlib import util

import pytest

WAITS = """
import pytest, torch
from torch.cuda import synchronize

def event():
    (event := torch.cuda.Event()).record()
    event.synchronize()

WAITS = {
    "none": lambda x: x.to("cuda", non_blocking=True),
    "device": lambda x: synchronize(),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "event": lambda x: event(),
    "upload": lambda x: x.to("cuda"),
    "literal": lambda x: torch.tensor([1.0], device="cuda"),
}

@pytest.mark.parametrize("kind", WAITS)
def test_wait(recbench, kind):
    x = torch.ones(4).pin_memory()
    recbench(lambda: WAITS[kind](x))

@pytest.mark.recbench(tolerance={"kernel_launches": "5%"})
def test_in_setup(recbench):
    recbench(lambda: None, setup=synchronize)

@pytest.mark.recbench(collective="all_reduce", size="4KiB")
def test_built_in(recbench, collective):
    recbench(collective)
"""
ONE_OFF_COST = """
import functools, time, torch

@functools.cache
def load_kernels():
    time.sleep(2.5)

def test_first(recbench):
    recbench(lambda: (load_kernels(), torch.cuda._sleep(1_000_000)))

def test_second(recbench):
    recbench(lambda: (load_kernels(), torch.cuda._sleep(1_000_000)))
"""
NEARLY_FULL = """
import os, psutil, torch
from pathlib import Path

def test_it(recbench):
    folder = Path({folder!r})
    crowded = any(psutil.pid_exists(int(other.name)) for other in folder.iterdir())
    (mine := folder / str(os.getpid())).touch()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((100 if crowded else 1000) * 2**20 / total)

    def step():
        for size in (60, 80):
            torch.empty(size * 2**20, dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(10_000_000)

    try:
        recbench(step)
    finally:
        mine.unlink()
"""
LAYOUT = """
import pytest

@pytest.mark.recbench(tables=2, rows=50, sharding="table_wise", planner={"local_world_size": 1})
def test_it(sharded_model): ...
"""


@pytest.fixture(scope="module")
def waits(new_cuda_project):
    project = new_cuda_project()
    project.write("test_it.py", WAITS)
    return project.run("--gpus=1", "--recbench-gate=counters")


@pytest.mark.parametrize("kind", ["device", "stream", "event", "upload", "literal"])
def test_a_wait_for_the_gpu_is_a_host_read_with_its_line(waits, kind):
    reads = waits.results[f"test_wait[{kind}]"]["metrics"]["host_reads"]
    assert (reads["value"], reads["sites"][0]["line"]["file"]) == (1, "test_it.py")


@pytest.mark.parametrize("test", ["test_wait[none]", "test_in_setup", "test_built_in"])
def test_neither_an_asynchronous_copy_nor_a_wait_that_is_not_the_steps_own_is(waits, test):
    assert waits.value(test, "host_reads") == 0


@pytest.mark.parametrize("edited", [False, True])
def test_a_cost_that_each_process_pays_once_fails_no_test_that_runs_alone(new_cuda_project, edited):
    project = new_cuda_project()
    project.write("test_it.py", ONE_OFF_COST)
    project.run("--gpus=1", "--recbench-budget=0.3", "--recbench-update")
    project.commit()
    project.write("test_it.py", ONE_OFF_COST + "# edited" * edited)
    run = project.run("--gpus=1", "--recbench-budget=0.3", "-k", "second")
    assert (run.status, run.value("test_second", "setup_time") > 2) == (0, True)


def test_sides_that_only_just_fit_together_are_timed_one_at_a_time(new_cuda_project, tmp_path):
    project = new_cuda_project()
    project.write("test_it.py", source := NEARLY_FULL.format(folder=str(tmp_path)))
    project.commit()
    project.write("test_it.py", source + "# edited")
    options = [
        "--recbench-budget=0.3",
        "--recbench-against=HEAD",
        f"--recbench-set=writes={tmp_path}",
    ]
    result = project.run("--gpus=1", *options).results["test_it"]
    assert "the GPU ran short of memory" in " ".join(result["notes"])
    assert not any(run["together"] for run in result["timing"]["runs"])
    assert result["verdict"] == "unchanged"


@pytest.mark.skipif(not util.find_spec("torchrec"), reason="needs TorchRec")
def test_a_made_up_layout_of_hosts_is_refused_by_name(new_stand_in_project):
    project = new_stand_in_project(gpus=2)
    project.write("test_it.py", LAYOUT)
    project.run("--gpus=2").assert_ending("test_it", "skipped", "local_world_size of 1")


def test_cupti_is_not_torn_down_between_profiles(new_cuda_project):
    project = new_cuda_project()
    project.write("test_it.py", "import os\ndef test_it(recbench): os.environ['TEARDOWN_CUPTI']")
    assert project.run("--gpus=1").status == 0
