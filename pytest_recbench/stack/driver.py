"""Ask NVIDIA's driver whether it is present and works, and how many GPUs it has."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError

_LIBRARY = "libcuda.so.1"
_TIMEOUT = 120
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_SCHEDULERS = ("sbatch", "qsub", "bsub")
_NO_DEVICE = 100
# The values of `CUresult` in cuda.h that have a usual cause.
_CAUSES = {
    34: "libcuda.so.1 is the CUDA toolkit's stub. Take its `stubs` folder off LD_LIBRARY_PATH.",
    802: "the system is not ready. With NVSwitch, start nvidia-fabricmanager, in the driver's "
    "version.",
    803: "libcuda.so.1 and the kernel's module differ in version. Reboot after an upgrade, and "
    "look for a stale `compat` folder on the library path.",
    804: "this GPU does not support forward compatibility. Take CUDA's `compat` folder off the "
    "library path, or upgrade the driver.",
    999: "the cause is unknown. See that the module nvidia_uvm is loaded, and read `dmesg`.",
}
# The script that queries the driver. Only `cuInit` and `cuDeviceGetCount` must exist.
# The attributes 75 and 76 are the compute capability.
_ASK = """
import ctypes, json, sys
from ctypes import byref
try:
    cuda = ctypes.CDLL(sys.argv[1])
except OSError as error:
    print(json.dumps({"unloadable": str(error)}))
    sys.exit()
count, version, device, major, minor = (ctypes.c_int() for _ in range(5))
status = cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count))
if hasattr(cuda, "cuDriverGetVersion"):
    cuda.cuDriverGetVersion(byref(version))
if count.value and hasattr(cuda, "cuDeviceGet") and hasattr(cuda, "cuDeviceGetAttribute"):
    cuda.cuDeviceGet(byref(device), 0)
    cuda.cuDeviceGetAttribute(byref(major), 75, device)
    cuda.cuDeviceGetAttribute(byref(minor), 76, device)
print(json.dumps({"status": status, "gpus": count.value, "version": version.value,
                  "capability": [major.value, minor.value]}))
"""


@dataclass(frozen=True)
class Driver:
    """The state of NVIDIA's driver. On a login node it is often present and sound, with no GPUs."""

    present: bool
    gpus: int = 0
    fault: str | None = None
    """Why it does not work, and what to do."""
    cuda: tuple[int, int] | None = None
    """The newest CUDA version that it supports. It runs builds of that major version or older."""
    capability: tuple[int, int] | None = None
    """The compute capability of the first GPU."""


def visible_gpus() -> int:
    """Return the number of visible GPUs.

    A broken driver raises unless the GPUs are hidden, since its machine probably has some.
    """
    driver = find_driver()
    if driver.fault and not gpus_are_hidden():
        raise RecbenchError(
            f"{driver.fault} To do without GPUs, pass --recbench-cpus N, or set "
            "CUDA_VISIBLE_DEVICES to nothing."
        )
    return driver.gpus


def gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def has_job_scheduler() -> bool:
    """Return whether a job scheduler is installed, so that other nodes may have GPUs."""
    return any(map(shutil.which, _SCHEDULERS))


@cache
def find_driver() -> Driver:
    """Query the driver in a child process, so that this one never initialises CUDA and can fork."""
    command = [sys.executable, "-I", "-S", "-c", _ASK, _LIBRARY]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        return _broken(f"it gave no answer within {_TIMEOUT} s. Check `nvidia-smi` and `dmesg`.")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        return _broken(f"asking it for the GPUs crashed ({last}). Check `nvidia-smi`.")
    # Libraries that share GPUs between containers print lines of their own.
    answer = next(line for line in done.stdout.splitlines() if line.startswith('{"'))
    return _interpret(json.loads(answer))


def _interpret(answer: dict[str, Any]) -> Driver:
    if error := answer.get("unloadable"):
        if error.startswith(f"{_LIBRARY}: cannot open shared object file"):
            return Driver(present=False)
        return _broken(f"its library does not load ({error}). Reinstall the driver.")
    status = answer["status"]
    if status not in (0, _NO_DEVICE):
        cause = _CAUSES.get(status, "check `nvidia-smi` and `dmesg`.")
        return _broken(f"it starts with CUDA error {status}: {cause}")
    if status == _NO_DEVICE and _module_is_missing():
        return _broken(
            "this machine has a GPU, but the kernel's module `nvidia` does not drive it. "
            "Run `modprobe nvidia`; after a kernel upgrade, rebuild the module."
        )
    version, (major, minor) = answer["version"], answer["capability"]
    return Driver(
        present=True,
        gpus=answer["gpus"] if status == 0 else 0,
        cuda=(version // 1000, version % 1000 // 10) if version else None,
        capability=(major, minor) if major else None,
    )


def _broken(cause: str) -> Driver:
    return Driver(present=True, fault=f"NVIDIA's driver is installed but does not work: {cause}")


def _module_is_missing() -> bool:
    """Return whether the PCI bus has an NVIDIA GPU that the `nvidia` kernel module is not driving.

    libcuda then reports no device, as it does on a login node, so only the bus tells them apart.
    """
    try:
        modules = {
            (device / "driver").resolve().name
            for device in _PCI_DEVICES.iterdir()
            if (device / "vendor").read_text().startswith(_NVIDIA)
            and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        }
    except OSError:
        return False
    # A GPU under vfio-pci is kept for a virtual machine on purpose.
    return bool(modules) and not modules & {"nvidia", "vfio-pci"}
