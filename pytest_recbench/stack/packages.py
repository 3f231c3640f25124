"""Find which torch, FBGEMM and TorchRec are installed, and test whether they run.

Versions are read from their files without importing them. The test runs in a child process, since a
mismatch can crash it.
"""

import enum
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from pathlib import Path

from pytest_recbench.version import __version__

LIBRARIES = ("torch", "torchrec", "fbgemm")
FBGEMM_CUDA, FBGEMM_CPU = "fbgemm-gpu", "fbgemm-gpu-cpu"
TORCHREC_FOR_TORCH = {"2.11": "1.6", "2.12": "1.7", "2.13": "1.8", "2.14": "1.9"}
"""The FBGEMM and TorchRec series that belongs to each series of torch."""
_TIMEOUT = 600
# The probe prints each stage's name first. `tolist` waits for the device, whose errors come late.
_SCRIPT = """
import sys
def stage(name):
    print(f"\\nstage {name}", flush=True)
device = sys.argv[1]
stage("TORCH")
import torch
assert torch.distributed.is_gloo_available(), "this torch has no gloo"
stage("DEVICE")
ones = torch.ones(3, dtype=torch.int64, device=device)
assert ones.cumsum(0).tolist() == [1, 2, 3], "torch's sum is wrong"
assert device == "cpu" or torch.distributed.is_nccl_available(), "this torch has no NCCL"
stage("IMPORT")
import fbgemm_gpu, torchrec.distributed
stage("KERNEL")
sums = torch.ops.fbgemm.asynchronous_complete_cumsum(ones)
assert sums.tolist() == [0, 1, 2, 3], "FBGEMM's sum is wrong"
"""


@dataclass(frozen=True)
class Stack:
    """The installed packages, with what their versions do not show."""

    packages: dict[str, str]
    torch_cuda: tuple[int, int] | None = None
    """The CUDA that torch was built with. PyPI's builds do not have it in their version."""
    fbgemm_cuda: int | None = None
    """The major version of the CUDA runtime that FBGEMM is linked to."""
    lacking: tuple[str, ...] = ()
    """What the installed TorchRec needs besides FBGEMM, and does not have."""

    @property
    def has_cpu_torch(self) -> bool:
        return "torch" in self.packages and self.torch_cuda is None

    @property
    def fbgemm_builds(self) -> list[str]:
        return [name for name in (FBGEMM_CUDA, FBGEMM_CPU) if name in self.packages]


def installed() -> dict[str, str]:
    return _versions_of(["torch", FBGEMM_CUDA, FBGEMM_CPU, "torchrec", "numpy"])


@cache
def versions() -> dict[str, str]:
    """Return the versions that are stored with every result."""
    builds = (FBGEMM_CUDA, FBGEMM_CPU)
    found = {"fbgemm" if name in builds else name: v for name, v in installed().items()}
    return {**found, "python": platform.python_version(), "recbench": __version__}


def find_stack() -> Stack:
    packages = installed()
    torch = _search("torch", "version.py", rb"(?m)^cuda\b.*= ['\"](\d+)\.(\d+)")
    fbgemm = _search("fbgemm_gpu", "fbgemm_gpu_tbe_utils.so", rb"libcudart\.so\.(\d+)")
    needs = torchrec_needs(series(packages["torchrec"])) if "torchrec" in packages else []
    names = [need.partition("==")[0] for need in needs]
    present = _versions_of(names)
    return Stack(
        packages,
        torch_cuda=(int(torch[1]), int(torch[2])) if torch else None,
        fbgemm_cuda=int(fbgemm[1]) if fbgemm else None,
        lacking=tuple(name for name in names if name not in present),
    )


def torchrec_needs(torchrec_series: str) -> list[str]:
    """Return TorchRec's requirements except FBGEMM, of which it always names the CUDA build."""
    needs = ["tensordict", "torchmetrics==1.0.3", "tqdm", "pyre-extensions"]
    return [*needs, "iopath"] if torchrec_series in ("1.6", "1.7") else needs


def series(version: str) -> str:
    """Return the major and minor version, such as `2.13` for `2.13.0+cpu`."""
    return ".".join(re.findall(r"\d+", version)[:2])


def _versions_of(names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in names:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def _search(package: str, file: str, pattern: bytes) -> re.Match[bytes] | None:
    """Search for `pattern` in a file at the top of a package, without importing it."""
    spec = util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    try:
        return re.search(pattern, Path(spec.origin).with_name(file).read_bytes())
    except OSError:
        return None


class ProbeResult(enum.Enum):
    """The stage at which the probe failed, or that it passed or was not run."""

    UNTRIED = "not loaded"
    TORCH = "torch cannot be imported"
    DEVICE = "torch cannot compute on the device"
    IMPORT = "TorchRec cannot be imported"
    KERNEL = "FBGEMM loads, but its kernels do not run on the device"
    WORKS = "torch, FBGEMM and TorchRec load"


def probe(device: str) -> tuple[ProbeResult, str]:
    """Run the stack on `device` in a child process. Return the outcome, and any error's text."""
    command = [sys.executable, "-c", _SCRIPT, device]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired as expired:
        return _last_stage(expired.stdout or b""), f"no answer within {_TIMEOUT} s"
    if done.returncode == 0:
        return ProbeResult.WORKS, ""
    return _last_stage(done.stdout), _summarise_error(
        done.stderr.decode(errors="replace"), done.returncode
    )


def _last_stage(output: bytes) -> ProbeResult:
    stages = re.findall(rb"(?m)^stage ([A-Z]+)$", output)
    return ProbeResult[stages[-1].decode()] if stages else ProbeResult.TORCH


def _summarise_error(output: str, status: int) -> str:
    """Summarise a failed probe's stderr by the first line of each exception in the chain.

    The further lines of a CUDA error are only general advice.
    """
    exceptions = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", output)
    if status > 0 and exceptions:
        return ", from ".join(reversed(exceptions))
    last = output.strip().rpartition("\n")[2]
    return f"exit status {status}. {last}".strip()
