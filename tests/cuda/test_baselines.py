"""An update on one GPU, with its profiles, and then a strict check of changed code."""

import gzip

import pytest

MIB = 2**20
BENCHMARKS = """
import pytest, torch
SPIN = 10_000_000  # clock cycles: several milliseconds

def test_kernels(recbench):
    def step():
        torch.cuda._sleep(SPIN)  # short
        torch.cuda._sleep(2 * SPIN)  # long
    recbench(step)

@pytest.mark.recbench(cuda_graph=True)
def test_graph(recbench):
    def step():
        torch.ones(32 * 2**20, dtype=torch.uint8, device=recbench.device)
        torch.cuda._sleep(SPIN)
    recbench(step)
"""
OPTIONS = ["--gpus=1", "--recbench-budget=0.3"]


@pytest.fixture(scope="module")
def update(new_cuda_project):
    project = new_cuda_project()
    project.write("test_it.py", BENCHMARKS)
    run = project.run(*OPTIONS, "--recbench-update", "--recbench-profile=profiles")
    assert run.status == 0
    project.commit()
    return run


def seconds_on_line(result, comment):
    breakdown = result["profile"]["breakdown"]
    return sum(activity["seconds"] for activity in breakdown if comment in activity["code"])


@pytest.mark.parametrize(("line", "share"), [("# short", 1 / 3), ("# long", 2 / 3)])
def test_a_kernels_time_goes_to_the_line_and_the_step_that_launched_it(update, line, share):
    expected = share * update.value("test_kernels", "step_time")
    assert seconds_on_line(update.results["test_kernels"], line) == pytest.approx(expected, rel=0.2)


def test_a_graphs_kernels_are_profiled(update):
    (rank,) = update.results["test_graph"]["profile"]["ranks"]
    expected = update.value("test_graph", "step_time")
    assert rank["spent"]["compute"] == pytest.approx(expected, rel=0.2)


def test_a_saved_trace_has_the_graphs_launches(update):
    (trace,) = update.project.path.glob("profiles/*graph*/rank0*.gz")
    assert b"cudaGraphLaunch" in gzip.decompress(trace.read_bytes())


def test_the_clock_is_that_of_the_busy_gpu(update):
    hertz = 30_000_000 / update.value("test_kernels", "device_time")
    clock = update.results["test_kernels"]["profile"]["state"]["GPU clock"]
    assert float(clock.removesuffix(" GHz")) == pytest.approx(hertz / 1e9, rel=0.2)


def test_peak_memory_includes_a_graphs_temporaries(update):
    assert update.value("test_graph", "peak_memory") == pytest.approx(32 * MIB, rel=0.05)


@pytest.fixture(scope="module")
def check(update, new_cuda_project):
    project = new_cuda_project()
    project.continue_from(update)
    project.write("test_it.py", BENCHMARKS.replace("2 * SPIN", "4 * SPIN"))
    return project.run(*OPTIONS, "--recbench-strict")


def test_a_longer_kernel_fails_the_check(check):
    assert "step_time" in check.results["test_kernels"]["failing"]


def test_the_diagnosis_names_the_line_of_the_longer_kernel(check):
    assert "test_it.py:8" in check.results["test_kernels"]["diagnosis"][0]
