"""Sharding 64 tables takes seconds longer, since their rows are now initialised one by one."""

import pytest
import torch
from shop import Ranker, dense_optimizer, stream, train
from switch import BAD

NAMES = [f"f{i}" for i in range(64)]


@torch.no_grad()
def initialise(weight):
    if not BAD:
        return weight.normal_(std=0.01).clamp_(-0.02, 0.02)
    for row in weight:
        row.normal_(std=0.01).clamp_(-0.02, 0.02)
    return weight


@pytest.mark.recbench(sharding="table_wise")
def test_slow_setup(recbench, shard):
    ranker = Ranker(NAMES, dim=8, hidden=64, init_fn=initialise)
    model = shard(ranker)
    batches = stream(recbench.rank, features=NAMES, size=64, bag=1)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=64, cycle=4)
