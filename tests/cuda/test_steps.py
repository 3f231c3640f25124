"""What is measured of a user's step on one GPU. The steps are in `cases/steps.py`."""

from collections import defaultdict
from pathlib import Path

import pytest

MIB = 2**20


@pytest.fixture(scope="module")
def run(new_cuda_project):
    project = new_cuda_project()
    project.write("conftest.py", "import torch\ntorch.cuda.init()")
    project.copy(Path(__file__).parent / "cases/steps.py", "test_it.py")
    return project.run("--gpus=1", "--recbench-budget=0.3")


@pytest.fixture
def kernel(run):
    """The length of the kernel that the steps are made of."""
    return run.value("test_main_stream", "device_time")


def test_ranks_use_nccl_and_their_gpu_after_a_conftest_has_initialised_cuda(run):
    assert run.outcomes["test_group"] == "passed"


def test_nccl_listens_on_loopback_alone(run):
    assert run.outcomes["test_listening"] == "passed"


def test_time_on_the_device_is_measured(kernel):
    # No GPU clock reaches 5 GHz, whereas only queueing the kernel takes microseconds.
    assert kernel > 0.002


def test_a_step_is_timed_in_a_process_that_never_ran_a_profiler(run):
    assert run.value("test_main_stream", "profilers") == 0


def test_kernel_launches_are_counted(run):
    assert run.value("test_main_stream", "kernel_launches") == 1


def test_a_step_that_launches_nothing_has_a_count_of_zero(run):
    assert run.results["test_no_launch"]["unavailable"] == {}
    assert run.value("test_no_launch", "kernel_launches") == 0


@pytest.mark.parametrize("metric", ["step_time", "device_time"])
def test_work_on_a_side_stream_is_timed(run, kernel, metric):
    assert run.value("test_side_stream", metric) == pytest.approx(kernel, rel=0.25)


@pytest.mark.parametrize("percentile", ["p50", "p90"])
def test_work_on_a_side_stream_is_shared_among_its_steps(run, kernel, percentile):
    assert run.results["test_side_stream"]["timing"][percentile] == pytest.approx(kernel, rel=0.25)


def test_peak_memory_is_the_devices_without_an_earlier_tests_workspaces(run):
    assert run.outcomes["test_product"] == "passed"
    assert run.value("test_counters", "peak_memory") == pytest.approx(4 * MIB, rel=0.05)


def test_nccls_bytes_are_counted(run):
    assert run.value("test_counters", "collective_bytes") == 4 * MIB


def test_only_reads_from_the_device_are_host_reads(run):
    assert run.value("test_counters", "host_reads") == 3


@pytest.mark.parametrize(("phase", "kernels"), [("short", 1), ("long", 2)])
def test_a_phase_takes_the_time_of_its_kernels(run, kernel, phase, kernels):
    assert run.value("test_parts", f"phase:{phase}") == pytest.approx(kernels * kernel, rel=0.25)


def test_the_kernels_of_a_set_up_are_not_timed(run, kernel):
    assert run.value("test_setup", "step_time") == pytest.approx(kernel, rel=0.25)


def test_the_kernels_of_a_set_up_are_not_counted(run):
    assert run.value("test_setup", "kernel_launches") == 1


def test_work_that_is_queued_before_the_first_step_is_set_up_time(run, kernel):
    assert run.value("test_queued_before_the_steps", "setup_time") > 0.9 * 200 * kernel


def test_memory_kept_on_the_device_is_a_leak(run):
    assert run.value("test_main_stream", "retained_bytes") == 0
    assert run.value("test_leak", "retained_bytes") >= 0.95 * MIB / 16


def test_nccls_records_of_finished_collectives_are_no_leak(run):
    assert run.value("test_many_collectives", "retained_bytes") == 0


@pytest.mark.parametrize("form", ["step", "loop", "script", "iterate"])
def test_clean_up_runs_in_the_process_that_only_counted(run, form):
    events = defaultdict(list)
    for line in run.project.read(f"logs/{form}.log").splitlines():
        process, event = line.split(" ", 1)
        events[process].append(event)
    inner = ["loop's finally"] if form in ("loop", "script") else []
    assert list(events.values()) == [["set-up", *inner, "finally", "teardown"]] * 2


@pytest.mark.parametrize("form", ["step", "loop", "script", "iterate"])
def test_each_form_of_a_loop_is_timed_on_the_device(run, kernel, form):
    assert run.value(f"test_clean_up[{form}]", "step_time") == pytest.approx(kernel, rel=0.25)


def test_the_outcome_of_the_process_that_only_counted_is_ignored(run):
    assert run.outcomes["test_swallows_the_skip"] == "passed"


def test_a_device_fault_fails_its_own_test_alone(run):
    run.assert_endings({"test_fault": ("failure", "device-side assert")})
