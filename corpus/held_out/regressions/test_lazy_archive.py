"""A dataset keeps its `.npz` archive open instead of taking the arrays out of it, so each batch
reads and checks the whole of them again.
"""

import itertools

import numpy as np
import torch
from switch import BAD
from tower import SIZE, Tower, make_rows, replicate, train

BATCHES = 64


class Clicks:
    def __init__(self, archive):
        self.columns = archive if BAD else dict(archive)

    def __getitem__(self, index):
        rows = slice(index * SIZE, (index + 1) * SIZE)
        features = self.columns["features"][rows]
        labels = self.columns["labels"][rows]
        return torch.from_numpy(features), torch.from_numpy(labels)


def test_lazy_archive(recbench, tmp_path):
    path = tmp_path / f"clicks-{recbench.rank}.npz"
    features, labels = make_rows(recbench.rank, size=BATCHES * SIZE)
    np.savez(path, features=features.numpy(), labels=labels.numpy())
    model, optimizer = replicate(Tower())
    with np.load(path) as archive:
        clicks, order = Clicks(archive), itertools.cycle(range(BATCHES))
        recbench(lambda: train(model, optimizer, clicks[next(order)]), samples=SIZE)
