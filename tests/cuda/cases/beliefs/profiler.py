"""Beliefs about what the profiler sees of the device."""

import json

import pytest
import torch
from helpers import (
    SPIN,
    calls_in,
    captured,
    launches_in,
    spin,
)


def test_the_profiler_sees_one_launch_for_each_kernel_and_none_for_a_view():
    x = torch.ones(4, device="cuda")
    assert launches_in(lambda: (x + 1, x.view(2, 2), spin(1))) == ["cudaLaunchKernel"] * 2


def test_the_profiler_sees_a_synchronisation_where_nothing_is_launched():
    assert "cudaDeviceSynchronize" in calls_in(lambda: None)


def test_a_replay_is_one_launch():
    x = torch.ones(4, device="cuda")
    assert launches_in(captured(lambda: x.add_(1).mul_(2)).replay) == ["cudaGraphLaunch"]


@pytest.fixture
def trace(tmp_path):
    def take(work):
        options = {"use_device": "cuda", "use_kineto": True, "profile_memory": True}
        with torch.autograd.profiler.profile(**options) as profile:
            with torch.profiler.record_function("step"):
                work()
            torch.cuda.synchronize()
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        return json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    return take


def only(events, **fields):
    (event,) = (e for e in events if e.get("ph") == "X" and fields.items() <= e.items())
    return event


def end_of(event):
    return event["ts"] + event["dur"]


def test_a_trace_ties_a_kernel_to_a_launch_within_its_operator(trace):
    x = torch.ones(4, device="cuda")
    events = trace(x.neg_)
    kernel, operator = only(events, cat="kernel"), only(events, cat="cpu_op", name="aten::neg_")
    launch = only(events, cat="cuda_runtime", name="cudaLaunchKernel")
    assert launch["args"]["correlation"] == kernel["args"]["correlation"]
    assert operator["ts"] <= launch["ts"] <= end_of(operator)


def test_a_kernel_outlasts_the_step_that_launched_it(idle, trace):
    events = trace(lambda: spin(4 * SPIN))
    kernel, step = only(events, cat="kernel"), only(events, cat="user_annotation", name="step")
    assert kernel["dur"] > 32_000
    assert end_of(kernel) > end_of(step) + kernel["dur"] / 2


def test_a_graphs_kernels_are_tied_to_its_launch(trace):
    x = torch.ones(4, device="cuda")
    events = trace(captured(lambda: x.add_(1).mul_(2)).replay)
    launch = only(events, name="cudaGraphLaunch")
    ties = [event["args"]["correlation"] for event in events if event.get("cat") == "kernel"]
    assert ties == [launch["args"]["correlation"]] * 2


def test_a_trace_has_the_devices_allocations(trace):
    events = trace(lambda: torch.empty(4096, dtype=torch.uint8, device="cuda"))
    memory = [event["args"] for event in events if event["name"] == "[memory]"]
    assert [args["Bytes"] for args in memory if args["Device Type"] == 1] == [4096, -4096]
