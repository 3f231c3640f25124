"""Someone logs histograms of all weights every 10, or 100, steps instead of every 1,000."""

import itertools

import numpy as np
import pytest
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD


def log_histograms(model):
    for weight in model.state_dict().values():
        sharded = hasattr(weight, "local_shards")
        for part in [s.tensor for s in weight.local_shards()] if sharded else [weight]:
            np.histogram(part.detach().numpy(), bins="auto")


@pytest.mark.recbench(sharding="table_wise")
@pytest.mark.parametrize(
    "every",
    [
        pytest.param(10, marks=pytest.mark.period(20)),
        pytest.param(100, marks=[pytest.mark.period(100), pytest.mark.optional]),
    ],
)
def test_periodic(recbench, shard, every):
    model, batches, number = shard(Ranker(dim=128)), stream(recbench.rank), itertools.count(1)
    optimizer = dense_optimizer(model)

    def step():
        train(model, optimizer, next(batches))
        if next(number) % (every if BAD else 1000) == 0:
            log_histograms(model)

    recbench(step, samples=SIZE, cycle=4)
