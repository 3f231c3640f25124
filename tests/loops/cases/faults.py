"""Loops that go wrong, each in its own way."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pytest_recbench

if "RANK" in os.environ:
    import torch
    import torch.distributed as dist


def going_wrong(recbench, fault):
    """Rank 1 meets the fault after some steps, while it has a child process."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    for pid in (child.pid, os.getpid()):
        Path(f"{pid}.pid").touch()

    def loop():
        for number in range(10**9):
            if number == 6 and recbench.rank == 1:
                fault()
            dist.all_reduce(torch.ones(1))
            pytest_recbench.tick()

    recbench.loop(loop)


def test_raises(recbench):
    going_wrong(recbench, lambda: 1 / 0)


def test_dies(recbench):
    going_wrong(recbench, lambda: os._exit(7))


def test_exits_with_a_status(recbench):
    going_wrong(recbench, lambda: sys.exit(3))


def test_exits_quietly(recbench):
    going_wrong(recbench, lambda: sys.exit(0))


@pytest.mark.recbench(timeout=5)
def test_hangs(recbench):
    going_wrong(recbench, lambda: time.sleep(600))


def test_too_short(recbench):
    recbench.script("plain.py", "--epochs", 1, "--batches", 10)


def test_just_long_enough(recbench):
    recbench.script("plain.py", "--epochs", 1, "--batches", 20)


def test_spawning(recbench):
    recbench.script("spawning.py", "spawn")


def test_shell_wrapper(recbench, tmp_path):
    (tmp_path / "train.sh").write_text("torchrun plain.py")
    recbench.script(tmp_path / "train.sh")


@pytest.mark.recbench(env={"OMP_NUM_THREADS": 2})
def test_late_variable(recbench):
    recbench.script("plain.py", step_on=print)


@pytest.mark.recbench(cwd="/usr", env={"RANK": None, "GREETING": "hello"})
def test_folder_and_variables(recbench, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, pytest_recbench\n"
        "assert os.getcwd() == '/usr'\n"
        "assert (os.getenv('RANK'), os.getenv('GREETING')) == (None, 'hello')\n"
        "while True: pytest_recbench.tick()"
    )
    recbench.script(tmp_path / "train.py")
    assert "RANK" in os.environ


def test_no_boundary(recbench):
    recbench.loop(lambda: [torch.ones(1) for _ in range(100)])


def test_misspelt_step_on(recbench):
    recbench.script("plain.py", "--epochs", 1, step_on="trian_step")


def test_step_on_in_c(recbench):
    recbench.script("plain.py", step_on=torch.ones)


def test_late_tick(recbench):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    end_step = pytest_recbench.tick

    def loop():
        while True:
            for _ in range(3):
                optimizer.step()
            end_step()

    recbench.loop(loop)


def test_throwaway_optimizer(recbench):
    def loop():
        for steps in (3, 10**9):
            optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
            weights.append(weight)
            for _ in range(steps):
                optimizer.step()

    weights = []
    recbench.loop(loop)


def test_failing_clean_up(recbench):
    def loop():
        results = {}
        try:
            for _ in range(10**9):
                pytest_recbench.tick()
            results["loss"] = 0
        finally:
            print(results["loss"])

    recbench.loop(loop)


@pytest.mark.recbench(script="-m plain --farewell runs/a")
def test_arguments_in_the_setting(recbench):
    recbench.script()


def test_other_backend(recbench):
    recbench.script("plain.py", "--backend", "nccl")


def test_bad_arguments(recbench):
    recbench.script("plain.py", "--epoks", 1)


def test_no_such_script(recbench):
    recbench.script("plain.py --epochs 1")


def test_no_such_module(recbench):
    recbench.script("-m", "nowhere")


def test_spent_iterator(recbench):
    for _ in recbench.iterate(iter([1, 2])):
        pass


def test_left_early(recbench):
    batches = recbench.iterate(range(100))
    for number in batches:
        if number == 4:
            break


def test_twice(recbench):
    recbench(lambda: None)
    recbench.loop(lambda: None)
