"""The row that each step writes to the training log gains the samples per second.

Source: https://github.com/xbpeng/MimicKit/pull/107
"""

import itertools
import os
import pathlib
import time

from switch import BAD
from tower import SIZE, Tower, replicate, stream, train


def test_throughput_column(recbench):
    model, optimizer = replicate(Tower())
    batches, counts, start = stream(recbench.rank), itertools.count(1), time.perf_counter()

    with pathlib.Path(os.devnull).open("w") as log:

        def step():
            loss, _ = train(model, optimizer, next(batches))
            samples, seconds = next(counts) * SIZE, time.perf_counter() - start
            row = {"seconds": seconds, "samples": samples, "loss": loss.item()}
            if BAD:
                row["samples/s"] = samples / seconds
            print(*(f"{name}={value:.4g}" for name, value in row.items()), file=log)

        recbench(step, samples=SIZE, cycle=4)
