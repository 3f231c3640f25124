"""A kernel that runs only every few steps, and holds up the host at a later line."""

BENCHMARK = """
import itertools, torch
SPIN = 10_000_000  # clock cycles: several milliseconds

def test_it(recbench):
    loss, steps = torch.ones(1, device=recbench.device), itertools.count(1)
    def step():
        torch.cuda._sleep(SPIN)
        if next(steps) % 25 == 0:
            torch.cuda._sleep({length} * SPIN)
        loss.item()
    recbench(step)
"""


def test_a_stall_on_the_device_is_charged_to_the_line_that_launched_it(new_cuda_project):
    project, options = new_cuda_project(), ["--gpus=1", "--recbench-budget=6"]
    project.write("test_it.py", BENCHMARK.format(length=0))
    project.run(*options, "--recbench-update")
    project.commit()
    project.write("test_it.py", BENCHMARK.format(length=12))
    cause = project.run(*options).results["test_it"]["diagnosis"][0]
    assert "every 25 steps" in cause
    assert "test_it.py:10" in cause
