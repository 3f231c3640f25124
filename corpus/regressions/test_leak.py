"""The running loss keeps every step's autograd graph."""

from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD


def test_leak(recbench, shard):
    model, batches, totals = shard(Ranker()), stream(recbench.rank), {"loss": 0.0}
    optimizer = dense_optimizer(model)

    def step():
        loss = train(model, optimizer, next(batches))
        totals["loss"] += loss if BAD else loss.detach()

    recbench(step, samples=SIZE, cycle=4)
