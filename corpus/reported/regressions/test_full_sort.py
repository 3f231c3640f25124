"""Each user's ten best items are found by sorting all the scores, not by a partial selection.

Source: https://github.com/elucherini/t-recs/pull/80
"""

import torch
from switch import BAD
from tower import SIZE, WIDTH, Tower, replicate, stream, train

USERS, ITEMS, BEST = 16, 5_000, 10


def recommend(users, items):
    scores = users @ items.T
    if BAD:
        return scores.argsort(dim=1, descending=True)[:, :BEST]
    return scores.topk(BEST, dim=1).indices


def test_full_sort(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)
    items = torch.randn(ITEMS, WIDTH, generator=torch.Generator().manual_seed(0))
    shown = torch.zeros(ITEMS, dtype=torch.bool)

    def step():
        batch = next(batches)
        train(model, optimizer, batch)
        shown[recommend(batch[0][:USERS], items)] = True

    recbench(step, samples=SIZE, cycle=4)
