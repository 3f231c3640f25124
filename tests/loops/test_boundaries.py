"""Steps are counted rightly wherever they end, and however soon the loop does."""

import pytest

SOURCE = """
import itertools, pytest, torch, torch.distributed as dist
from virtual_time import clock

def optimizer_of(*sizes):
    weights = [torch.ones(size, requires_grad=True) for size in sizes]
    return weights, torch.optim.SGD([{"params": [one]} for one in weights])

def forever(recbench, step, **options):
    def loop():
        for number in itertools.count():
            dist.all_reduce(torch.ones(1))
            step(number)
    recbench.loop(loop, **options)

def test_inference_mode(recbench):
    def predict(x): return x @ x
    def step(_):
        with torch.inference_mode():
            predict(torch.ones(2, 2))
    forever(recbench, step, step_on=predict)

@pytest.mark.parametrize("whole", [False, True])
def test_compiled(recbench, whole):
    (weight,), optimizer = optimizer_of(4)
    update = torch.compile(optimizer.step, backend="eager") if not whole else optimizer.step
    def step(_):
        (weight * 2).sum().backward()
        update()
        optimizer.zero_grad()
    compiled = torch.compile(step, backend="eager") if whole else step
    forever(recbench, lambda _: compiled(0))

def test_each_group_in_turn(recbench):
    _, optimizer = optimizer_of(1, 2, 3)
    groups = optimizer.param_groups
    def step(_):
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups
    forever(recbench, step)

def test_replaced_parameter(recbench):
    optimizer = optimizer_of(1)[1]
    def step(number):
        optimizer.param_groups[0]["params"] = [torch.ones(1, requires_grad=True)]
        optimizer.step()
    forever(recbench, step)

@pytest.mark.recbench(timeout=30)
def test_overflow_on_one_rank(recbench):
    ((weight,), optimizer), scaler = optimizer_of(1), torch.GradScaler("cpu")
    def step(number):
        overflows = recbench.rank == 1 and number % 10 == 7
        scaler.scale(weight.sum() * (float("inf") if overflows else 1.0)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    forever(recbench, step)
"""
KERNELS = "--recbench-set=gate=[kernel_launches]"
OWN_TOOLS = """
import torch, pytest_recbench

def test_profiler(recbench):
    def loop():
        weight = torch.ones(4, device="cuda")
        schedule = torch.profiler.schedule(wait=10, warmup=1, active=1)
        with torch.profiler.profile(schedule=schedule) as profiler:
            while True:
                weight.mul_(1)
                profiler.step()
                pytest_recbench.tick()
    recbench.loop(loop)

def captured():
    weight = torch.ones(4, device="cuda", requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight])
    for _ in range(3):
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    while True:
        graph.replay()
        yield

def test_graph(recbench):
    recbench.loop(lambda: all(not step for step in captured()))

def test_graph_with_ticks(recbench):
    def loop():
        for _ in captured():
            pytest_recbench.tick()
    recbench.loop(loop, step_on="pytest_recbench.tick")
"""
SHORT = """
import pytest, torch, pytest_recbench
from virtual_time import clock

@pytest.mark.recbench(world_size=1, gate=["step_time", "mean_step_time"])
@pytest.mark.parametrize(("steps", "stalls"), [(20, False), (100, False), (100, True)])
def test_it(recbench, clock, steps, stalls):
    def loop():
        for number in range(steps):
            clock.spend(0.01 if stalls else 0.01 * {slower})
            if stalls and number % 25 == 24:
                clock.spend({slower} - 1)
            pytest_recbench.tick()
    recbench.loop(loop)
"""


@pytest.fixture(scope="module")
def run(with_programs):
    project = with_programs()
    project.write("test_it.py", SOURCE)
    return project.run("--recbench-gate=counters")


@pytest.mark.parametrize(
    "test",
    [
        "inference_mode",
        "compiled[False]",
        "compiled[True]",
        "each_group_in_turn",
        "replaced_parameter",
        "overflow_on_one_rank",
    ],
)
def test_a_step_is_one_round_of_the_loop(run, test):
    assert run.value(f"test_{test}", "collective_calls") == 1


def test_operators_are_counted_under_inference_mode(run):
    assert run.value("test_inference_mode", "flops") == 16


def test_a_script_keeps_its_profiler_and_its_graph(new_cuda_project):
    project = new_cuda_project()
    project.write("test_it.py", OWN_TOOLS)
    run = project.run("--gpus=1", "--recbench-gate=counters", KERNELS)
    assert "own code is using" in run.results["test_profiler"]["unavailable"]["kernel_launches"]
    run.assert_ending("test_graph", "failure", "after each replay")
    assert run.value("test_graph_with_ticks", "kernel_launches") == 1


@pytest.fixture(scope="module")
def short(with_programs):
    project = with_programs()
    project.write("test_it.py", SHORT.format(slower=1))
    project.commit()
    project.write("test_it.py", SHORT.format(slower=1.3))
    return project.run("--recbench-against=HEAD")


@pytest.mark.parametrize("steps", [20, 100])
def test_a_loop_that_ends_is_run_again(short, steps):
    short.assert_ending(f"test_it[{steps}-False]", "failure", "regressed: step_time")
    change = short.results[f"test_it[{steps}-False]"]["metrics"]["step_time"]["change"]
    assert change == pytest.approx(0.3, rel=1e-3)


def test_a_stall_is_seen_in_a_short_loop(short):
    short.assert_ending("test_it[100-True]", "failure", "regressed: mean_step_time")
