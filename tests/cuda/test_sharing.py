"""What NCCL and graphs leave in a process is no leak, and seldom costs the next test its ranks."""

import pytest

MIB = 2**20
DDP = """
import pytest, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def step_of(recbench):
    model = DistributedDataParallel(torch.nn.Linear(1024, 1024).to(recbench.device))
    batch = torch.ones(2, 1024, device=recbench.device)
    return lambda: model(batch).sum().backward()

@pytest.mark.parametrize("number", range(3))
def test_ddp(recbench, number):
    recbench(step_of(recbench))

@pytest.mark.recbench(collective="all_reduce", size="4KiB", cuda_graph=[True, False])
def test_collective(recbench, collective):
    recbench(collective)
"""
GRAPHS = f"""{DDP}
@pytest.mark.recbench(cuda_graph=True)
def test_graphed_ddp(recbench):
    recbench(step_of(recbench))

@pytest.mark.parametrize("size", [32, 64])
def test_own_graph(recbench, size):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(size * 2**20, dtype=torch.uint8, device=recbench.device)
    recbench(graph.replay)
"""
SCRIPT = """
import os, sys, torch, torch.distributed as dist, pytest_recbench
os.environ["TORCH_NCCL_BLOCKING_WAIT"] = sys.argv[2]
dist.init_process_group(sys.argv[1])
x = torch.zeros(4, device="cuda")
while True:
    for _ in range(12):
        dist.all_reduce(x)
    pytest_recbench.tick()
"""
OPTIONS = ["-v", "--gpus=1", "--recbench-budget=0.3"]


@pytest.fixture(scope="module")
def update(new_cuda_project):
    project = new_cuda_project()
    project.write("test_it.py", DDP)
    run = project.run(*OPTIONS, "--recbench-update")
    project.commit()
    return run


def test_ddps_buckets_and_a_graphed_collective_leave_the_group_fit_for_more(update):
    assert (update.status, update.groups()) == (0, 2)


def test_a_step_that_keeps_nothing_retains_nothing(update):
    assert {update.value(test, "retained_bytes") for test in update.results} == {0}


def test_kernels_are_counted_only_on_request(update):
    result = update.results["test_ddp[0]"]
    assert "kernel_launches" not in {*result["metrics"], *result["unavailable"]}


@pytest.mark.slow
def test_unchanged_code_passes_twenty_checks_in_a_row(update):
    runs = [update.project.run(*OPTIONS, "--recbench-strict") for _ in range(20)]
    assert [(run.status, *set(run.verdicts().values())) for run in runs] == [(0, "unchanged")] * 20


@pytest.fixture(scope="module")
def graphs(new_cuda_project):
    project = new_cuda_project()
    project.write("test_it.py", GRAPHS)
    return project.run(*OPTIONS, "-k", "graphed_ddp or own_graph")


def test_a_ddp_step_can_be_captured(graphs):
    assert graphs.outcomes["test_graphed_ddp"] == "passed"


def test_a_communicator_that_was_captured_serves_no_other_test(graphs):
    assert graphs.groups() == 2


@pytest.mark.parametrize("size", [32, 64])
def test_peak_memory_includes_the_pool_of_a_steps_own_graph(graphs, size):
    peak = graphs.value(f"test_own_graph[{size}]", "peak_memory")
    assert peak == pytest.approx(size * MIB, rel=0.1)


def test_a_script_may_have_two_backends_or_no_watchdog(new_cuda_project):
    project = new_cuda_project()
    project.write("train.py", SCRIPT)
    project.write("bench_both.yaml", "script: train.py\nargs: ['cpu:gloo,cuda:nccl', '0']")
    project.write("bench_blocking.yaml", "script: train.py\nargs: [nccl, '1']\ntimeout: 20")
    run = project.run("--gpus=1", "--recbench-gate=counters", "bench_both.yaml")
    assert run.value("script", "retained_bytes") == 0
    assert project.run("--gpus=1", "--recbench-gate=counters", "bench_blocking.yaml").status == 0
