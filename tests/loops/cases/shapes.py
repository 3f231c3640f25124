"""Loops of many shapes, each of which passes."""

import os

import psutil
import pytest

import pytest_recbench

if "RANK" in os.environ:
    import torch
    import torch.distributed as dist
    import trainer


def test_plain(recbench, shared_tmp_path):
    measured = recbench.script("plain.py", "--farewell", shared_tmp_path / "bye", samples=4)
    assert recbench.result is measured
    assert (shared_tmp_path / f"bye.{recbench.rank}").read_text() == "logged: True"
    dist.barrier()  # The script has called destroy_process_group.


def test_as_a_module(recbench):
    recbench.script("-m", "plain")


def test_accumulating(recbench):
    recbench.script("plain.py", "--accumulate", 3)


def test_short_epochs(recbench):
    recbench.script("plain.py", "--batches", 5)


def test_workers(recbench):
    recbench.script("plain.py", "--workers", 2)
    assert not [child for child in psutil.Process().children() if child.status() != "zombie"]


def test_named_in_a_script(recbench):
    recbench.script("plain.py", step_on="plain.train_step")


def test_trainer(recbench):
    fitting = trainer.Trainer()
    recbench.loop(lambda: fitting.fit(trainer.Task()))
    assert fitting.interrupted


def test_bound_method(recbench):
    task = trainer.Task()
    recbench.loop(lambda: trainer.Trainer().fit(task), step_on=task.training_step)


def test_inherited_method(recbench):
    class Mine(trainer.Task):
        pass

    recbench.loop(lambda: trainer.Trainer().fit(Mine()), step_on="Mine.training_step")


def test_tick_after_three_updates(recbench):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])

    def loop():
        while True:
            for _ in range(3):
                dist.all_reduce(torch.ones(1))
                optimizer.step()
            pytest_recbench.tick()

    recbench.loop(loop)


def test_turns_exceptions_into_a_status(recbench):
    def loop():
        try:
            while True:
                pytest_recbench.tick()
        except BaseException:
            raise SystemExit(1)  # noqa: B904

    recbench.loop(loop)


def test_iterate(recbench):
    seen = []
    for batch in recbench.iterate([1, 2, 3], samples=8):
        seen.append(batch)
        dist.all_reduce(torch.ones(1))  # in the loop
        pytest_recbench.tick()
    assert seen[:7] == [1, 2, 3, 1, 2, 3, 1]
    assert recbench.result.counters["collective_calls"] == 1


@pytest.mark.recbench(samples=16, step_on="train_step", args="--accumulate 2", script="plain.py")
def test_from_settings(recbench):
    recbench.script()


def test_swallowing_every_exception(recbench):
    def loop():
        try:
            for _ in range(10**9):
                try:
                    dist.all_reduce(torch.ones(1))
                    pytest_recbench.tick()
                except:  # noqa: E722
                    continue
        finally:
            tidied.append(True)

    tidied = []
    recbench.loop(loop)
    assert tidied


def test_retrying_after_every_exception(recbench):
    def train():
        while True:
            dist.all_reduce(torch.ones(1))
            pytest_recbench.tick()

    def retrying(function):
        while True:
            try:  # noqa: SIM105
                function()
            except BaseException:
                pass

    recbench.loop(lambda: retrying(lambda: retrying(train)))


@pytest.mark.parametrize(("every", "shift"), [(7, 0), (7, 3), (20, 0), (50, 20)])
def test_now_and_then(recbench, every, shift):
    for number in recbench.iterate(range(10**9)):
        dist.all_reduce(torch.ones(1))
        if number % every == shift:
            dist.all_reduce(torch.ones(1))
