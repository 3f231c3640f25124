"""A program for one process, which ends its steps itself and so needs no optimizer."""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch

import pytest_recbench

PAUSE = float(os.environ.get("PAUSE", "0.002"))
Path("checkpoint").write_text("new")
if folder := os.environ.get("PIDS"):
    Path(folder, f"{os.getpid()}.pid").touch()
if sys.argv[1:] == ["meets"]:  # A job that starts much later would pass for a helper.
    __import__("torch._dynamo")  # The first tick would, and that sets the jobs seconds apart.
    Path(f"{os.getpid()}.ready").touch()
    while len(list(Path().glob("*.ready"))) < 2:
        time.sleep(0.001)
for step in itertools.count():
    torch.ones(8, 8) @ torch.ones(8, 8)  # the work
    time.sleep(PAUSE)
    pytest_recbench.tick()
    match sys.argv[1:]:
        case ["ends", steps] if step == int(steps):
            break
        case ["raises"] if step == 25:
            raise ValueError(f"cannot reach {os.environ['DATABASE']}")
        case ["dies"] if step == 25:
            os.kill(os.getpid(), signal.SIGKILL)
        case ["hangs"] if step == 25:
            time.sleep(600)  # the hang
