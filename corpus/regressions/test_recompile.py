"""A compiled tower counts its calls in a Python attribute."""

import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD


class Tower(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.calls = layers, 0

    def forward(self, x):
        if BAD:
            self.calls += 1
        return self.layers(x)


def test_recompile(recbench, shard):
    ranker = Ranker()
    ranker.head = Tower(ranker.head)
    ranker.head.compile(backend="aot_eager")
    model, batches = shard(ranker), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
