"""The order of 800 features is looked up by name in every step, instead of once."""

import pytest
from shop import Ranker, dense_optimizer, stream, train
from switch import BAD

NAMES = [f"feature_{i:04}" for i in range(800)]
ARRIVING = [f"feature_{i:04}" for i in reversed(range(800))]


class Wide(Ranker):
    order = None

    def ids(self, batch):
        keys = batch.sparse_features.keys()
        if BAD or self.order is None:
            self.order = [keys.index(name) for name in NAMES]
        return batch.sparse_features.permute(self.order)


@pytest.mark.recbench(sharding="table_wise")
def test_quadratic(recbench, shard):
    tables = {f"t{i}": NAMES[200 * i : 200 * i + 200] for i in range(4)}
    model = shard(Wide(NAMES, dim=4, hidden=64, tables=tables))
    batches = stream(recbench.rank, features=ARRIVING, size=32, bag=1)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=32, cycle=4)
