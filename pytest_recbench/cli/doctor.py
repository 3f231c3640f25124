"""`recbench doctor`: check that the driver, torch, FBGEMM and TorchRec fit, and offer fixes."""

import importlib
import sys

from pytest_recbench.errors import RecbenchError
from pytest_recbench.sandbox.sandboxes import describe_protection
from pytest_recbench.stack import repairs
from pytest_recbench.stack.driver import Driver, find_driver, gpus_are_hidden, has_job_scheduler
from pytest_recbench.stack.fitting import Diagnosis, cuda_of_index, diagnose, dotted
from pytest_recbench.stack.packages import ProbeResult, find_stack, probe
from pytest_recbench.stack.repairs import describe
from pytest_recbench.units import plural


def run(*, fix: bool, build: str | None = None) -> int:
    if build not in (None, "cpu", "cuda") and not cuda_of_index(build or ""):
        raise RecbenchError(f"--build takes cpu, cuda or a CUDA build such as cu126, not {build!r}")
    driver = find_driver()
    print(f"python: {sys.executable}\ndevices: {_devices(driver)}")
    print(f"files: {describe_protection()}")
    diagnosis = _examine(driver, build)
    if fix and diagnosis.needs_build:
        print(f"Nothing was changed: that takes --build {diagnosis.needs_build}.")
    elif fix and diagnosis.repair:
        try:
            steps = repairs.steps_of(diagnosis.repair)
        except RecbenchError:
            # The diagnosis has already said what the user must do first.
            print("Nothing was changed.")
            return 1
        for step in steps:
            print(f"$ {step}", flush=True)
            step.run()
        importlib.invalidate_caches()
        diagnosis = _examine(driver, build)
    return int(bool(diagnosis.problems))


def _devices(driver: Driver) -> str:
    if driver.fault:
        return "unknown, as NVIDIA's driver does not work"
    if not driver.present:
        return "CPU only; there is no NVIDIA driver"
    if not driver.gpus:
        why = "CUDA_VISIBLE_DEVICES hides them" if gpus_are_hidden() else "as on a login node"
        return f"CPU only; NVIDIA's driver is here, but no GPU ({why})"
    parts = [plural(driver.gpus, "GPU")]
    if driver.capability:
        parts.append(f"compute capability {dotted(driver.capability)}")
    if driver.cuda:
        parts.append(f"driver for CUDA {dotted(driver.cuda)}")
    return ", ".join(parts)


def _examine(driver: Driver, build: str | None) -> Diagnosis:
    on_gpu = driver.gpus > 0 and build != "cpu"
    place = "the GPU" if on_gpu else "the CPU"
    if build not in (None, "cpu") and not driver.present:
        outcome = ProbeResult.UNTRIED
        result = "not loaded, as that takes a driver: run the doctor on a node with GPUs too"
    else:
        outcome, error = probe("cuda" if on_gpu else "cpu")
        if outcome is ProbeResult.WORKS:
            result = f"{outcome.value}, and run on {place}"
        elif outcome in (ProbeResult.IMPORT, ProbeResult.KERNEL):
            result = f"torch runs on {place}, but FBGEMM or TorchRec fails: {error}"
        else:
            result = f"torch fails on {place}: {error}"
    diagnosis = diagnose(find_stack(), driver, outcome, build=build, in_cluster=has_job_scheduler())
    print(f"{describe(diagnosis, build)}\n{result}")
    return diagnosis
