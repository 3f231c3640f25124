"""A running quantile of the scores loses its window, so each step sorts all that came before."""

import collections

import torch
from switch import BAD
from tower import SIZE, Tower, replicate, stream, train


def test_growing_cost(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)
    scores = collections.deque(maxlen=None if BAD else 4)

    def step():
        _, logits = train(model, optimizer, next(batches))
        scores.append(logits)
        ordered = torch.cat(list(scores)).sort().values
        return ordered[len(ordered) * 9 // 10]

    recbench(step, samples=SIZE, cycle=4)
