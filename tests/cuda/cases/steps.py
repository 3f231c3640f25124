"""Steps on one GPU whose figures are known. They run in this order, and need torch alone."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.recbench(tolerance={"kernel_launches": "5%"})
SPIN = 10_000_000
"""Clock cycles: several milliseconds."""
MIB = 2**20
kept = []


def spin(times=1):
    torch.cuda._sleep(times * SPIN)


def test_group(recbench, process_group):
    assert dist.get_backend(process_group) == "nccl"
    assert recbench.device == torch.device("cuda", torch.cuda.current_device())


def test_listening(recbench):
    dist.all_reduce(torch.ones(1, device=recbench.device))
    sockets = psutil.Process().net_connections("tcp")
    addresses = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
    assert addresses - {"::1"} == {"127.0.0.1"}


def test_main_stream(recbench, monkeypatch):
    started, start = [], torch.profiler.profile.start
    monkeypatch.setattr(torch.profiler.profile, "start", lambda p: started.append(start(p)))
    recbench(spin)
    recbench.record("profilers", len(started), better="lower")


def test_side_stream(recbench):
    stream = torch.cuda.Stream()

    def step():
        with torch.cuda.stream(stream):
            spin()

    recbench(step)


def test_product(recbench):
    """It leaves cuBLAS's workspaces behind, for the forward and the backward pass."""
    weight = torch.ones(64, 64, device=recbench.device, requires_grad=True)
    (weight @ weight).sum().backward()


def test_counters(recbench):
    def step():
        x = torch.ones(MIB, device=recbench.device)
        dist.all_reduce(x)
        x[0].item(), x[:4].cpu(), x[:4].tolist(), torch.ones(1).item()

    recbench(step)


def test_no_launch(recbench):
    x = torch.ones(4, device=recbench.device)
    recbench(lambda: dist.all_reduce(x))


def test_parts(recbench):
    def step():
        with recbench.phase("short"):
            spin()
        with recbench.phase("long"):
            spin(2)

    recbench(step)


def test_setup(recbench):
    recbench(spin, setup=lambda: spin(3))


def test_queued_before_the_steps(recbench):
    spin(200)
    recbench(spin)


def test_leak(recbench):
    def step():
        spin()
        kept.append(torch.empty(MIB // 16, dtype=torch.uint8, device=recbench.device))

    recbench(step)


def test_many_collectives(recbench):
    sent, received = (torch.ones(4, device=recbench.device) for _ in range(2))
    recbench(lambda: [dist.all_to_all_single(received, sent) for _ in range(12)])


def note(test, event):
    Path("logs").mkdir(exist_ok=True)
    with Path(f"logs/{test}.log").open("a") as log:
        print(os.getpid(), event, file=log)


@pytest.fixture
def resource(form):
    note(form, "set-up")
    yield
    note(form, "teardown")


def forever():
    try:
        while True:
            spin()
    finally:
        note(os.environ["FORM"], "loop's finally")


@pytest.mark.recbench(writes="logs/")
@pytest.mark.parametrize("form", ["step", "loop", "script", "iterate"])
def test_clean_up(recbench, resource, form, monkeypatch):
    monkeypatch.setenv("FORM", form)
    Path("train.py").write_text(f"import {__name__}\n{__name__}.forever()")
    try:
        if form == "step":
            recbench(spin)
        elif form == "loop":
            recbench.loop(forever, step_on=f"{__name__}.spin")
        elif form == "script":
            recbench.script("train.py", step_on=f"{__name__}.spin")
        else:
            for _ in recbench.iterate(range(10)):
                spin()
    finally:
        note(form, "finally")


@pytest.fixture
def needs_the_result(recbench):
    yield
    assert recbench.result


def test_swallows_the_skip(recbench, needs_the_result):
    with contextlib.suppress(pytest.skip.Exception):
        recbench(spin)
    assert recbench.result


def test_fault(recbench):
    torch.ones(1, device=recbench.device)[torch.tensor([5], device=recbench.device)].item()


def test_after_the_fault(recbench):
    assert torch.ones(1, device=recbench.device).item() == 1
