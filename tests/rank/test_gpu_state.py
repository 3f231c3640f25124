"""NVML's refusals and MIG's ids, which no one machine shows."""

import sys

import pynvml
import pytest

from pytest_recbench.rank.instruments.device_state import GpuMonitor


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def answer(monkeypatch):
    def replace(name, function):
        monkeypatch.setattr(pynvml, f"nvml{name}", function)

    handles = {"GPU-whole": "gpu", "MIG-part": "instance"}
    replace("Init", lambda: None)
    replace("SystemGetDriverVersion", lambda: "580")
    replace("DeviceGetHandleByUUID", lambda uuid: handles.get(uuid) or refuse())
    replace("DeviceGetDeviceHandleFromMigDeviceHandle", {"instance": "gpu"}.__getitem__)
    replace("DeviceGetClockInfo", lambda handle, _: 1410 if handle == "gpu" else refuse())
    replace("DeviceGetCurrentClocksThrottleReasons", lambda _: 0x25)
    replace("DeviceGetEnforcedPowerLimit", lambda _: 400_000)
    replace("DeviceGetComputeRunningProcesses", lambda _: [1, 2])
    return replace


def sampled(uuid="whole"):
    monitor = GpuMonitor(uuid)
    monitor.sample()
    return monitor


def test_throttling_is_that_of_the_samples_and_not_of_the_idle_gpu(answer):
    monitor = sampled()
    answer("DeviceGetCurrentClocksThrottleReasons", lambda _: 0x1)
    assert monitor.describe()["GPU throttling"] == "heat, power cap"


@pytest.mark.parametrize(
    ("query", "lost"),
    [
        ("DeviceGetClockInfo", "GPU clock"),
        ("DeviceGetCurrentClocksThrottleReasons", "GPU throttling"),
        ("DeviceGetEnforcedPowerLimit", "GPU power limit"),
        ("DeviceGetComputeRunningProcesses", "processes on the GPU"),
    ],
)
def test_a_refused_query_loses_only_its_own_answer(answer, query, lost):
    whole = sampled().describe()
    answer(query, refuse)
    assert sampled().describe() == whole | {lost: "unknown"} != whole


def test_a_mig_instance_has_the_clock_of_its_parent(answer):
    assert sampled("part").describe()["GPU clock"] == "1.4 GHz"


def test_a_gpu_that_nvml_does_not_know_is_reported(answer):
    assert sampled("other").describe() == {"GPU state": "unknown (Not Supported)"}


def test_an_environment_without_nvml_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert sampled().describe() == {"GPU state": "unknown without nvidia-ml-py"}
