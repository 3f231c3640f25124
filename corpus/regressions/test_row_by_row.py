"""Slices of a table in memory give way to a DataLoader, which fetches and stacks single rows.

Source: https://github.com/shenweichen/DeepCTR-Torch/issues/70
"""

from switch import BAD
from torch.utils.data import DataLoader, TensorDataset
from tower import Tower, make_rows, replicate, train

SIZE = 512


def epochs(table):
    while True:
        if BAD:
            yield from DataLoader(table, batch_size=SIZE)
        else:
            yield from (table[start : start + SIZE] for start in range(0, len(table), SIZE))


def test_row_by_row(recbench):
    model, optimizer = replicate(Tower())
    batches = epochs(TensorDataset(*make_rows(recbench.rank, size=4 * SIZE)))

    def step():
        batch = next(batches)
        train(model, optimizer, batch)

    recbench(step, samples=SIZE, cycle=4)
