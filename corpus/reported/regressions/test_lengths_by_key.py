"""A batch of 400 features counts its ids key by key, instead of leaving the KeyedJaggedTensor to
count them all in one reduction.

Source: https://github.com/meta-pytorch/torchrec/pull/1179
"""

import pytest
import torch
from shop import Ranker, dense_optimizer, make_batch, train
from switch import BAD
from torchrec import KeyedJaggedTensor
from torchrec.datasets.utils import Batch

FEATURES, SIZE = [f"f{i}" for i in range(400)], 16


def combine(features):
    lengths = [feature.lengths() for feature in features.values()]
    counts = [int(of_key.sum()) for of_key in lengths] if BAD else None
    return KeyedJaggedTensor(
        keys=list(features),
        values=torch.cat([feature.values() for feature in features.values()]),
        lengths=torch.cat(lengths),
        length_per_key=counts,
    ).sync()


@pytest.mark.recbench(sharding="table_wise")
def test_lengths_by_key(recbench, shard):
    tables = {"user": FEATURES[:200], "item": FEATURES[200:]}
    model = shard(Ranker(FEATURES, dim=4, hidden=16, tables=tables))
    optimizer = dense_optimizer(model)
    rows = make_batch(recbench.rank, FEATURES, SIZE, bag=1)
    features = rows.sparse_features.to_dict()

    def step():
        train(model, optimizer, Batch(rows.dense_features, combine(features), rows.labels))

    recbench(step, samples=SIZE)
