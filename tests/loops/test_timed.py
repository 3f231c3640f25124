import pytest

TESTS = """
import pytest
from virtual_time import clock

@pytest.mark.recbench(budget=1, gate="step_time", world_size=1)
def test_loop(recbench, clock):
    recbench.script("slow.py", samples=10)
"""
SCRIPT = """
import time, torch
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
clock = time.perf_counter.__self__
clock.spend(60)
while True:
    clock.spend(0.004)
    optimizer.step()
    clock.spend({})
"""


@pytest.fixture(scope="module")
def paired(with_programs):
    project = with_programs()
    project.write("test_it.py", TESTS)
    project.write("slow.py", SCRIPT.format(0.006))
    project.commit()
    project.write("slow.py", SCRIPT.format(0.009))
    return project.run("--recbench-against=HEAD", "--recbench-profile=traces")


def test_the_step_time_is_the_whole_round_of_the_loop(paired):
    step = paired.results["test_loop"]["metrics"]["step_time"]
    assert (step["baseline"], step["value"]) == pytest.approx((0.010, 0.013), rel=1e-3)


def test_a_slower_loop_fails(paired):
    paired.assert_ending("test_loop", "failure", "regressed: step_time")


def test_traces_are_saved_of_a_loop(paired):
    (stacks,) = paired.project.path.glob("traces/*/rank0.folded")
    assert "Optimizer.step#SGD.step" in stacks.read_text()


@pytest.fixture(scope="module")
def profiled(with_programs):
    project = with_programs()
    source = "import trainer\ndef test_it(recbench): recbench.loop(lambda: {})"
    project.write("test_it.py", source.format("trainer.Trainer().fit(trainer.Task())"))
    slow = project.read("trainer.py").replace("assert loss is not None", "time.sleep(0.02)")
    project.write("trainer.py", f"import time\n{slow}")
    options = ["--recbench-budget=1", "--recbench-set=world_size=1", "--recbench-html=page.html"]
    return project.run(*options, "--recbench-profile=traces").results["test_it"]["profile"]


def test_a_profile_has_the_lines_of_a_loop(profiled):
    assert any("time.sleep" in str(activity) for activity in profiled["breakdown"])


def test_a_closures_work_is_not_the_optimizers(profiled):
    assert {"dense forward", "backward", "optimizer"} <= profiled["ranks"][0]["phases"].keys()


def test_a_script_is_simulated(with_programs):
    project = with_programs()
    project.write("tox.ini", "[pytest]\naddopts = -p recbench\n")
    project.write("bench_it.yaml", "script: plain.py")
    run = project.run("--recbench-simulate=h100", "--gpus=8")
    assert run.value("script", "collective_calls") == 1


FREED_HEAP = """
import pytest

@pytest.mark.recbench(budget=0.2, gate="peak_memory", world_size=1)
@pytest.mark.parametrize("freed", [0, 64])
def test_it(recbench, freed):
    # These are too small for pages of their own, and the one that stays pins the heap's top.
    blocks = [bytearray(2**16) for _ in range(16 * freed + 1)]
    del blocks[:-1]
    for _ in recbench.iterate(range(10)):
        pass
"""


def test_a_loop_keeps_its_freed_heap_as_under_torchrun(with_programs):
    project = with_programs()
    project.write("test_it.py", FREED_HEAP)
    run = project.run()
    kept = run.value("test_it[64]", "peak_memory") - run.value("test_it[0]", "peak_memory")
    assert kept > 32 * 2**20
