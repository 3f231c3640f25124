"""Every step runs a full garbage collection, which visits all that TorchRec's import made."""

import gc
import time

import torchrec.distributed  # noqa: F401
from switch import BAD


def test_full_collection(recbench):
    def step():
        time.sleep(0.040)
        if BAD:
            gc.collect()

    recbench(step)
