"""Negatives are now drawn without replacement, for which NumPy shuffles the whole catalogue.

Source: https://github.com/keiohta/tf2rl/issues/126
"""

import numpy as np
import torch
from switch import BAD
from tower import SIZE, WIDTH, Tower, replicate, stream, train

ITEMS, BUCKETS, NEGATIVES = 500_000, 4096, SIZE // 2


def test_distinct_negatives(recbench):
    model, optimizer = replicate(Tower())
    batches, random = stream(recbench.rank), np.random.RandomState(recbench.rank)
    hashed = torch.randn(BUCKETS, WIDTH)
    labels = (torch.arange(SIZE) >= NEGATIVES).float()

    def step():
        clicked, _ = next(batches)
        ids = random.choice(ITEMS, NEGATIVES, replace=not BAD)
        negatives = hashed[torch.from_numpy(ids) % BUCKETS]
        train(model, optimizer, (torch.cat([negatives, clicked[NEGATIVES:]]), labels))

    recbench(step, samples=SIZE, cycle=4)
