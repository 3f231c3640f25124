"""A loader's worker fills a shuffle buffer that has grown from 6 to 600 MiB."""

import itertools

import torch
from switch import BAD
from tower import SIZE, WIDTH, Tower, make_rows, replicate, train

BUFFERED = 9600 if BAD else 96


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        features, labels = make_rows(0)
        buffer = features.expand(BUFFERED, SIZE, WIDTH).clone()
        for number in itertools.count():
            yield buffer[number * 7 % BUFFERED].clone(), labels.clone()


def test_worker_memory(recbench):
    model, optimizer = replicate(Tower())
    batches = iter(torch.utils.data.DataLoader(Shuffled(), batch_size=None, num_workers=1))
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE)
