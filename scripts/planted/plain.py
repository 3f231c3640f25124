"""The planted step in a plain loop on two ranks, without the plugin.

python plain.py KIND SHARE    # prints the amount that adds that share, and what it then added
"""

import contextlib
import datetime
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed as dist
from by_hand import by_hand
from plants import Plant
from scipy.stats import trim_mean

PATIENCE = 60
WARMUP_STEPS = 10
TURN = 4
SECONDS = 12
"""The length of one measurement of an amount."""
LEAST_SHARE = 0.1
"""A smaller one is lost in the noise, so its amount is scaled down from this one's."""


@contextlib.contextmanager
def two_ranks(kind):
    """Yields a function that takes one step on both ranks, with the amount that it is given.

    Rank 0 is this process. It tells rank 1 when to step, since its caller goes by its own clock.
    """
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        context = multiprocessing.get_context("fork")
        peer = context.Process(target=_follow, args=(theirs, kind, store), daemon=True)
        peer.start()
        step = _make_step(0, kind, store)

        def both(amount):
            ours.send(amount)
            step(amount)

        for _ in range(WARMUP_STEPS):
            both(0)
        yield both
        ours.send(None)
        peer.join(PATIENCE)


def _follow(pipe, kind, store):
    step = _make_step(1, kind, store)
    while pipe.poll(PATIENCE) and (amount := pipe.recv()) is not None:
        step(amount)


def _make_step(rank, kind, store):
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    plant = Plant(kind, 0)
    slower = plant.into(by_hand(pipelined=False))

    def step(amount):
        plant.amount = amount
        slower()

    return step


def _added(step, amount):
    """The share that the amount adds to the step, from turns with and without it."""
    ratios, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        seconds = {}
        for side in random.sample([0, amount], 2):
            start = time.perf_counter()
            for _ in range(TURN):
                step(side)
            seconds[side] = time.perf_counter() - start
        ratios.append(seconds[amount] / seconds[0])
    return trim_mean(ratios, 0.15) - 1


def calibrate(kind, share):
    """The cost is not quite proportional to the amount, so that is corrected near the share."""
    amount = {"work": 400_000, "spread": 8_000}[kind]
    with two_ranks(kind) as step:

        def added(times):
            return statistics.fmean(_added(step, amount) for _ in range(times))

        amount = round(amount * max(share, LEAST_SHARE) / added(1))
        amount = round(amount * share / added(4))
        return {"amount": amount, "added": added(3)}


if __name__ == "__main__":
    print(json.dumps(calibrate(sys.argv[1], float(sys.argv[2]))))
