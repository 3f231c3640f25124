"""Every rank takes a thread for each core of the machine."""

import os

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD


def set_up_process(ranks):
    cores = os.cpu_count()
    torch.set_num_threads(cores if BAD else max(1, cores // ranks))


@pytest.mark.own_run
def test_threads(recbench, shard):
    set_up_process(recbench.world_size)
    model, batches = shard(Ranker()), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
