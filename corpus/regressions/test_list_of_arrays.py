"""A batch is made straight from a list of NumPy rows, which torch reads number by number.

Source: https://github.com/pytorch/pytorch/issues/57467
"""

import numpy as np
import torch
from switch import BAD
from tower import SIZE, Tower, replicate, train

WIDTH = 256


def collate(rows):
    return torch.tensor(rows if BAD else np.array(rows))


def test_list_of_arrays(recbench):
    model, optimizer = replicate(Tower(WIDTH))
    random = np.random.default_rng(recbench.rank)
    rows = [random.standard_normal(WIDTH, dtype=np.float32) for _ in range(SIZE)]
    labels = torch.from_numpy(random.integers(2, size=SIZE)).float()
    recbench(lambda: train(model, optimizer, (collate(rows), labels)), samples=SIZE)
