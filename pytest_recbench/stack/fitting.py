"""Decide what is wrong with the installed packages, and which builds suit the driver and GPU.

This module reads and runs nothing. PyPI has one CUDA build each of torch and FBGEMM, for CUDA 13.
The others are on PyTorch's indexes, such as `cu126`.
"""

import re
from dataclasses import dataclass, field

from pytest_recbench.stack.driver import Driver
from pytest_recbench.stack.packages import (
    FBGEMM_CPU,
    FBGEMM_CUDA,
    TORCHREC_FOR_TORCH,
    ProbeResult,
    Stack,
    series,
    torchrec_needs,
)

Cuda = tuple[int, int]
PYPI_CUDA: Cuda = (13, 0)
_LEGACY_CUDA: Cuda = (12, 6)
OLDEST_DRIVER = {12: 525, 13: 580}
"""The oldest driver that runs each major version of CUDA."""
_AMPERE, _BLACKWELL = 8, 10
_EXACT_CAPABILITIES, _BLACKWELL_RTX = ((9, 0), (10, 0)), (12, 0)
"""Kernels for these are built as 9.0a and so on, which no later GPU runs."""
DEFAULT_TORCH = "2.13.0"
_ON_A_LOGIN_NODE = (
    "If this is a login node, run the doctor on a node with GPUs, or pass --build cuda here."
)


class NoWheelError(Exception):
    """Nothing that is published can run here. The message says what to do instead."""


@dataclass(frozen=True)
class Wheel:
    """A package as it should be installed."""

    name: str
    version: str
    index: str | None = None
    """The name of one of PyTorch's indexes, or None for the installer's usual index."""
    change: bool = False
    """Whether to install it even if a build of that version is there."""

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def index_url(self) -> str:
        return f"https://download.pytorch.org/whl/{self.index}"


def index_name(cuda: Cuda) -> str:
    return f"cu{cuda[0]}{cuda[1]}"


def cuda_of_index(name: str) -> Cuda | None:
    match = re.fullmatch(r"cu(\d\d)(\d)", name)
    return (int(match[1]), int(match[2])) if match else None


def cuda_for(driver: Driver) -> Cuda:
    """Return the CUDA version of the torch build to install. If the driver's is unknown, PyPI's."""
    if driver.cuda is None or driver.cuda >= PYPI_CUDA:
        return PYPI_CUDA
    too_new_a_gpu = driver.capability is not None and driver.capability[0] >= _BLACKWELL
    if driver.cuda[0] < _LEGACY_CUDA[0] or too_new_a_gpu:
        raise NoWheelError(
            f"the driver is for CUDA {dotted(driver.cuda)}, which is too old for the builds that "
            f"suit this GPU. Upgrade it to {OLDEST_DRIVER[PYPI_CUDA[0]]} or later"
        )
    return _LEGACY_CUDA


def has_kernels_for(capability: tuple[int, int], *, from_pypi: bool) -> bool:
    """Return whether FBGEMM's wheel runs on such a GPU. It has no PTX, and PyPI's is cut down."""
    exactly = _EXACT_CAPABILITIES if from_pypi else (*_EXACT_CAPABILITIES, _BLACKWELL_RTX)
    return capability[0] == _AMPERE or capability in exactly


def fbgemm_index(torch_cuda: Cuda, driver: Driver) -> str | None:
    """Return the PyTorch index with the FBGEMM for that torch and this GPU, or None for PyPI."""
    if driver.capability and not has_kernels_for(driver.capability, from_pypi=False):
        raise NoWheelError(
            "FBGEMM's wheels need compute capability 8.x, 9.0, 10.0 or 12.0, and this GPU has "
            f"{dotted(driver.capability)}. Build FBGEMM from source for it"
        )
    if torch_cuda[0] != PYPI_CUDA[0]:
        return index_name(torch_cuda)
    # FBGEMM has one build for all of CUDA 13, and none for 13.2.
    if driver.capability and not has_kernels_for(driver.capability, from_pypi=True):
        return index_name(PYPI_CUDA)
    return None


def dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


@dataclass(frozen=True)
class Repair:
    """What to uninstall, and the stack that should be there afterwards."""

    remove: list[str]
    torch: Wheel
    fbgemm: Wheel
    torchrec: Wheel
    needs: list[str]


@dataclass
class Diagnosis:
    """The problems of a stack, and their repair if installing packages can fix them."""

    packages: dict[str, str]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repair: Repair | None = None
    needs_build: str | None = None
    """The `--build` that the user must pass to confirm a repair that may harm a CUDA stack."""


def diagnose(
    stack: Stack,
    driver: Driver,
    outcome: ProbeResult = ProbeResult.UNTRIED,
    *,
    build: str | None = None,
    in_cluster: bool = False,
) -> Diagnosis:
    """List the stack's problems, and plan a repair where one can help.

    `build` is what the user asked for: `cpu`, `cuda`, or an index's name such as `cu126`.
    """
    fitting = _Fitting(stack, driver, outcome, build)
    diagnosis = Diagnosis(stack.packages, fitting.problems())
    unexplained = not diagnosis.problems and outcome not in (ProbeResult.WORKS, ProbeResult.UNTRIED)
    if unexplained:
        diagnosis.problems.append(outcome.value)
    # Reinstalling the same packages can fix damaged files, but not a device that cannot run them.
    if diagnosis.problems and (not unexplained or outcome is ProbeResult.IMPORT):
        try:
            diagnosis.repair = fitting.repair(unexplained=unexplained)
        except NoWheelError as error:
            diagnosis.problems.append(str(error))

    if driver.fault and build != "cpu":
        diagnosis.problems.insert(0, driver.fault)
    if diagnosis.repair is None or build is not None:
        return diagnosis
    if driver.fault:
        diagnosis.repair = None
        diagnosis.notes.append("Nothing is installed until the driver works, or --build is given.")
    elif fitting.endangers_cuda(diagnosis.repair):
        diagnosis.needs_build = "cuda" if fitting.for_cuda else "cpu"
    elif in_cluster and not (driver.present or stack.fbgemm_builds or stack.has_cpu_torch):
        diagnosis.needs_build = "cpu"
    if diagnosis.needs_build == "cpu" and not stack.has_cpu_torch:
        diagnosis.notes.append(_ON_A_LOGIN_NODE)
    return diagnosis


def wants_cuda(stack: Stack, driver: Driver, build: str | None) -> bool:
    """Return whether the stack should use CUDA builds.

    Where there is a driver, FBGEMM's CUDA build serves CPU ranks too, so an installed one is kept.
    """
    usable = driver.present and not stack.has_cpu_torch
    if build == "cpu":
        return usable and FBGEMM_CUDA in stack.packages
    if build is not None or driver.gpus:
        return True
    return usable and stack.fbgemm_builds != [FBGEMM_CPU]


class _Fitting:
    """Checks one stack against its machine and the build that the user asked for."""

    def __init__(
        self, stack: Stack, driver: Driver, outcome: ProbeResult, build: str | None
    ) -> None:
        self._stack, self._packages, self._outcome = stack, stack.packages, outcome
        self.for_cuda = wants_cuda(stack, driver, build)
        # For CPU ranks, the driver's version and the GPU's model do not matter.
        self._driver = Driver(driver.present) if build == "cpu" else driver
        self._requested_cuda = cuda_of_index(build or "")
        self._torch = self._packages.get("torch")
        self._partner_series = TORCHREC_FOR_TORCH.get(series(self._torch or DEFAULT_TORCH))

    def problems(self) -> list[str]:
        found = [self._torch_problem(), self._fbgemm_problem()]
        if "torchrec" not in self._packages and self._outcome is not ProbeResult.WORKS:
            found.append("TorchRec is not installed")
        found += [
            f"{name} {self._packages[name]} does not match torch {self._torch}, "
            f"which needs {self._partner_series}"
            for name in (*self._stack.fbgemm_builds, "torchrec")
            if self._torch and self._mismatches(name)
        ]
        if self._stack.lacking:
            found.append(f"TorchRec needs {', '.join(self._stack.lacking)}")
        return [problem for problem in found if problem]

    def _mismatches(self, name: str) -> bool:
        version = self._packages.get(name)
        return bool(version and self._partner_series and series(version) != self._partner_series)

    def _torch_problem(self) -> str | None:
        cuda, driver = self._stack.torch_cuda, self._driver
        if self._torch is None:
            return "torch is not installed"
        if not self.for_cuda:
            return None
        if cuda is None:
            return "torch is a CPU build, which cannot use GPUs"
        if self._requested_cuda:
            if cuda == self._requested_cuda:
                return None
            return f"torch is built for CUDA {dotted(cuda)}, not {dotted(self._requested_cuda)}"
        # The driver of a login node need not be that of the nodes which run the stack.
        if driver.gpus and driver.cuda and driver.cuda[0] < cuda[0]:
            oldest = OLDEST_DRIVER.get(cuda[0])
            needed = f"driver {oldest} or later" if oldest else "a newer driver"
            return (
                f"torch is built for CUDA {dotted(cuda)}, which needs {needed}, "
                f"and this driver is for CUDA {dotted(driver.cuda)}"
            )
        return None

    def _fbgemm_problem(self) -> str | None:
        stack, builds = self._stack, self._stack.fbgemm_builds
        if not builds:
            # A nightly, or a build from source, goes by another name or by none.
            return None if self._outcome is ProbeResult.WORKS else "FBGEMM is not installed"
        if len(builds) == 2:
            return f"{FBGEMM_CUDA} and {FBGEMM_CPU} are both installed, and share one folder"
        if builds == [FBGEMM_CPU]:
            return "FBGEMM is the CPU build, which cannot use GPUs" if self.for_cuda else None
        if not self.for_cuda:
            lacks = "a CUDA build of torch" if stack.has_cpu_torch else "NVIDIA's driver"
            return f"{FBGEMM_CUDA} is the CUDA build, which cannot be imported without {lacks}"
        if stack.torch_cuda and stack.fbgemm_cuda not in (None, stack.torch_cuda[0]):
            return (
                f"FBGEMM is built for CUDA {stack.fbgemm_cuda}, "
                f"and torch for {dotted(stack.torch_cuda)}"
            )
        capability = self._driver.capability
        if self._outcome is ProbeResult.KERNEL and capability and self._lacks_kernels(capability):
            return f"this FBGEMM has no kernels for compute capability {dotted(capability)}"
        return None

    def _lacks_kernels(self, capability: tuple[int, int]) -> bool:
        from_pypi = "+" not in self._packages[FBGEMM_CUDA]
        return not has_kernels_for(capability, from_pypi=from_pypi)

    def repair(self, *, unexplained: bool = False) -> Repair:
        """Plan the repair. `unexplained` reinstalls FBGEMM and TorchRec even if they match."""
        if self._partner_series is None:
            pairs = ", ".join(
                f"torch {known} with {partner}" for known, partner in TORCHREC_FOR_TORCH.items()
            )
            raise NoWheelError(
                f"no FBGEMM or TorchRec is known for torch {self._torch}; known are {pairs}"
            )
        torch, cuda = self._torch_wheel()
        name = FBGEMM_CUDA if cuda else FBGEMM_CPU
        change = bool(unexplained or self._fbgemm_problem() or self._mismatches(name))
        change = change or bool(cuda and self._stack.fbgemm_cuda not in (None, cuda[0]))
        index = fbgemm_index(cuda, self._driver) if cuda and change else None
        remove = [other for other in self._stack.fbgemm_builds if other != name]
        if torch.change and self._torch and torch.index is None:
            # To an installer, 2.13.0+cpu is as good as PyPI's 2.13.0.
            remove.append("torch")
        return Repair(
            remove,
            torch,
            Wheel(name, f"{self._partner_series}.*", index, change),
            Wheel("torchrec", f"{self._partner_series}.*", change=unexplained),
            torchrec_needs(self._partner_series),
        )

    def _torch_wheel(self) -> tuple[Wheel, Cuda | None]:
        """Return a wheel of the user's torch version, and the CUDA for FBGEMM's build, if any."""
        version = (self._torch or DEFAULT_TORCH).partition("+")[0]
        if not self.for_cuda:
            return Wheel("torch", version), None
        if not self._torch_problem():
            return Wheel("torch", version), self._stack.torch_cuda
        cuda = self._requested_cuda or cuda_for(self._driver)
        if cuda == PYPI_CUDA and self._stack.torch_cuda is None:
            return Wheel("torch", version, change=True), cuda
        index = index_name(cuda)
        return Wheel("torch", f"{version}+{index}", index, change=True), cuda

    def endangers_cuda(self, repair: Repair) -> bool:
        """Return whether `repair` removes a CUDA build that may work, here or on another node."""
        if FBGEMM_CUDA in repair.remove or (repair.torch.change and self._stack.torch_cuda):
            return True
        replaced = repair.fbgemm.change and FBGEMM_CUDA in self._packages
        shown_to_be_wrong = self._outcome is not ProbeResult.WORKS and bool(self.problems())
        return replaced and not shown_to_be_wrong
