"""The plan replicates the tables instead of placing each on one rank, so they lose the fused
kernel and all their rows are reduced in every step.
"""

import pytest
from shop import SIZE, Ranker, dense_optimizer, stream
from switch import BAD

SHARDING = "data_parallel" if BAD else "table_wise"


@pytest.mark.recbench(sharding=SHARDING)
def test_replicated_tables(recbench, shard):
    model, batches = shard(Ranker()), stream(recbench.rank)
    optimizer = dense_optimizer(model)

    def step():
        optimizer.zero_grad()
        loss, _ = model(next(batches))
        loss.backward()
        optimizer.step()

    recbench(step, samples=SIZE, cycle=4)
