"""The distributed sampler is told the epoch, so that the epochs no longer share one order.

Source: https://github.com/Spijkervet/SimCLR/pull/26
"""

import itertools

from switch import BAD
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tower import SIZE, Tower, make_rows, replicate, train


def epochs(loader):
    for epoch in itertools.count():
        if BAD:
            loader.sampler.set_epoch(epoch)
        yield from loader


def test_sampler_epoch(recbench):
    model, optimizer = replicate(Tower())
    rows = TensorDataset(*make_rows(0, size=8 * SIZE))
    loader = DataLoader(rows, batch_size=SIZE, sampler=DistributedSampler(rows))
    batches = epochs(loader)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=len(loader))
