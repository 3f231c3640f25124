"""Beliefs about NVML."""

import time

import pynvml
import pytest
import torch
from helpers import (
    SPIN,
    between_events,
    spin,
)

IDLE = 0x1
"""NVML's reason for a low clock when nothing runs."""
SET_BY_HAND = 0x2


@pytest.fixture
def nvml():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")


def test_nvml_knows_a_gpu_by_torchs_id_with_a_prefix(nvml):
    assert pynvml.nvmlDeviceGetEnforcedPowerLimit(nvml) > 10_000
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{torch.cuda.get_device_properties(0).uuid}")


def test_nvml_reports_work_that_has_just_ended(nvml):
    for _ in range(20):
        spin()
    torch.cuda.synchronize()
    clock = pynvml.nvmlDeviceGetClockInfo(nvml, pynvml.NVML_CLOCK_SM)
    reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(nvml)
    print(f"just after work: {clock} MHz, reasons {reasons:#x}")
    assert not reasons & IDLE
    assert clock * 1e6 == pytest.approx(SPIN / between_events(spin), rel=0.2)


def test_nvml_reports_no_throttling_once_the_gpu_has_idled(idle, nvml):
    time.sleep(1)
    clock = pynvml.nvmlDeviceGetClockInfo(nvml, pynvml.NVML_CLOCK_SM)
    reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(nvml)
    print(f"after a second: {clock} MHz, reasons {reasons:#x}")
    assert not reasons & ~(IDLE | SET_BY_HAND)
