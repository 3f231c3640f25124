"""A schedule reads its step number from a checkpointed tensor, not from a Python int."""

import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD


class Schedule:
    def __init__(self):
        self.saved, self.count = torch.zeros((), dtype=torch.long), 0

    def due(self):
        self.saved += 1
        self.count += 1
        if BAD:
            return int(self.saved) % 100_000 == 0
        return self.count % 100_000 == 0


def test_host_sync(recbench, shard):
    model, batches, schedule = shard(Ranker()), stream(recbench.rank), Schedule()
    optimizer = dense_optimizer(model)

    def step():
        train(model, optimizer, next(batches))
        schedule.due()

    recbench(step, samples=SIZE, cycle=4)
