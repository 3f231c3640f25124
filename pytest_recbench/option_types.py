"""Argument types that pytest's options and the `recbench` command share."""

import argparse
import contextlib
import math
from pathlib import Path


def text(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("is empty; is a CI variable unset?")
    return value


def path(value: str) -> Path:
    return Path(text(value))


def count(value: str) -> int:
    if not text(value).strip().isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of at least 1, not {value!r}")
    return int(value)


def seconds(value: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text(value)) < math.inf:
            return float(value)
    raise argparse.ArgumentTypeError(f"needs a positive number of seconds, not {value!r}")
