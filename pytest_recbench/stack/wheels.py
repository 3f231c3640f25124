"""Which published builds of torch and FBGEMM suit a driver and a GPU.

PyPI has one CUDA build of each, for CUDA 13. The others are on PyTorch's indexes, such as `cu126`.
"""

import re
from dataclasses import dataclass

from pytest_recbench.stack.driver import Driver

Cuda = tuple[int, int]

PYPI_CUDA: Cuda = (13, 0)
_LEGACY_CUDA: Cuda = (12, 6)
OLDEST_DRIVER = {12: 525, 13: 580}
"""For each major version of CUDA."""
_AMPERE, _BLACKWELL = 8, 10
_EXACT_CAPABILITIES, _BLACKWELL_RTX = ((9, 0), (10, 0)), (12, 0)
"""Kernels for these are built as 9.0a and so on, which no later GPU runs."""


class NoWheelError(Exception):
    """Nothing that is published can run here. The message says what to do instead."""


@dataclass(frozen=True)
class Wheel:
    """A package as it should be installed."""

    name: str
    version: str
    index: str | None = None
    """One of PyTorch's, or None for the installer's usual index."""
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
    """The build of torch to install. A driver that does not tell its version gets PyPI's."""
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
    """Tell whether FBGEMM's wheel runs there. It holds no PTX, and PyPI's is cut down in size."""
    exactly = _EXACT_CAPABILITIES if from_pypi else (*_EXACT_CAPABILITIES, _BLACKWELL_RTX)
    return capability[0] == _AMPERE or capability in exactly


def fbgemm_index(torch_cuda: Cuda, driver: Driver) -> str | None:
    """Where the FBGEMM for that torch and this GPU is."""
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
