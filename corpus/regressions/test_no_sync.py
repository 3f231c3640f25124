"""Accumulation whose no_sync covers backward only, so every micro-batch is all-reduced."""

import contextlib

from shop import SIZE, Ranker, dense_optimizer, stream
from switch import BAD
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper


def test_no_sync(recbench, shard):
    wrapper = DefaultDataParallelWrapper(static_graph=False)
    model = shard(Ranker(hidden=512), data_parallel_wrapper=wrapper)
    batches = stream(recbench.rank, size=64)
    optimizer = dense_optimizer(model)

    def step():
        optimizer.zero_grad()
        for micro in range(4):
            quiet = model._dmp_wrapped_module.no_sync if micro < 3 else contextlib.nullcontext
            with contextlib.nullcontext() if BAD else quiet():
                loss, _ = model(next(batches))
            with quiet():
                loss.backward()
        optimizer.step()

    recbench(step, samples=SIZE)
