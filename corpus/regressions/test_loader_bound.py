"""Reading a batch gets slower than the step that it used to hide behind."""

import time

import torch
from switch import BAD


class Clicks(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.070 if BAD else 0.005)
            yield 1


def test_loader_bound(recbench):
    batches = iter(torch.utils.data.DataLoader(Clicks(), batch_size=None, num_workers=1))

    def step():
        next(batches)
        time.sleep(0.040)  # This stands for the device's work.

    recbench(step)
