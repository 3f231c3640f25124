"""Work of a known duration. It is outside the test file, so profiles name the caller's line."""

import time

from pytest_recbench._compat.torch_runtime import occupy_cuda_stream

_CLOCK_CYCLES = 10_000_000
_SECONDS = 0.005
"""About as long as `_CLOCK_CYCLES` take on a GPU."""


def spin(units: int) -> None:
    """Queue a kernel that keeps the GPU busy, and return without waiting for it."""
    occupy_cuda_stream(units * _CLOCK_CYCLES)
    # Stay on the caller's line a little longer: a profile's line times are off by microseconds.
    sum(range(2000))


def sleep(units: int) -> None:
    time.sleep(units * _SECONDS)
