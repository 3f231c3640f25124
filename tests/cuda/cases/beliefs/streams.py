"""Beliefs about streams, events, and what makes the host wait."""

import ctypes

import pytest
import torch
from helpers import (
    SPIN,
    between_events,
    spin,
)
from torch.utils._python_dispatch import TorchDispatchMode


def test_the_driver_counts_the_gpus_that_torch_sees():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    assert count.value == torch.cuda.device_count() > 0


def test_results_are_on_the_device_of_their_operands():
    weight = torch.nn.Linear(4, 4).to("cuda").weight
    (weight * 2).sum().backward()
    assert {weight.device, weight.t().device, weight.grad.device} == {torch.device("cuda", 0)}
    assert weight.to("cuda") is weight
    assert weight.cpu().is_cpu
    assert not weight.is_cpu


def test_a_launch_returns_before_its_kernel_ends(idle):
    torch.cuda._sleep(10 * SPIN)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    assert torch.cuda.current_stream().query()


def spin_on(stream):
    with torch.cuda.stream(stream):
        spin()


def test_events_time_a_kernel_in_milliseconds(idle):
    one, two = between_events(spin), between_events(lambda: spin(2 * SPIN))
    print(f"the spinning kernel counts at {SPIN / one / 1e9:.2f} GHz")
    assert 0.008 < one < 0.08
    assert two == pytest.approx(2 * one, rel=0.2)


def test_an_event_has_no_time_until_the_device_reaches_it(idle):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    spin(10 * SPIN)
    end.record()
    with pytest.raises(RuntimeError):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_events_do_not_see_another_stream(idle):
    stream = torch.cuda.Stream()
    assert between_events(lambda: spin_on(stream)) < between_events(spin) / 4


def test_events_see_a_stream_that_theirs_waits_for(idle):
    stream = torch.cuda.Stream()

    def work():
        spin_on(stream)
        torch.cuda.current_stream().wait_stream(stream)

    assert between_events(work) > between_events(spin) * 0.75


def test_synchronize_waits_for_every_stream(idle):
    spin_on(stream := torch.cuda.Stream())
    torch.cuda.synchronize()
    assert stream.query()


@pytest.mark.parametrize("read", ["item", "tolist", "cpu"])
def test_a_read_waits_for_its_stream(idle, read):
    x = torch.ones(1, device="cuda")
    spin()
    getattr(x, read)()
    assert torch.cuda.current_stream().query()


def test_a_copy_from_pinned_memory_does_not_wait(idle):
    pinned = torch.ones(1024).pin_memory()
    pinned.to("cuda")
    spin(10 * SPIN)
    pinned.to("cuda", non_blocking=True)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize(
    ("read", "operator"),
    [
        ("item", "aten::_local_scalar_dense"),
        ("tolist", "aten::_to_copy"),
        ("cpu", "aten::_to_copy"),
    ],
)
def test_a_dispatch_mode_sees_a_read(read, operator):
    seen, x = [], torch.ones(1, device="cuda")

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func._schema.name)
            return func(*args, **(kwargs or {}))

    with Watcher():
        getattr(x, read)()
    assert seen == [operator]


def test_a_blocking_copy_to_the_device_waits_for_its_stream(idle):
    pinned = torch.ones(1024).pin_memory()
    spin()
    pinned.to("cuda")
    assert torch.cuda.current_stream().query()


def test_synchronize_goes_through_the_function_that_can_be_watched(monkeypatch):
    calls = []
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lambda: calls.append(1))
    torch.cuda.synchronize()
    assert calls == [1]
