"""The planted step in a plain loop on two ranks, without the plugin."""

import contextlib
import datetime
import multiprocessing
import tempfile
from pathlib import Path

import torch.distributed as dist
from by_hand import by_hand
from plants import Plant

PATIENCE = 60
WARMUP_STEPS = 10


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
        plant.share = amount
        slower()

    return step
