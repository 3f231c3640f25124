"""Validation loses its `no_grad`, so the scores that it collects hold every batch's activations.

Source: https://github.com/skorch-dev/skorch/issues/218
"""

import pytest
import torch
from switch import BAD
from tower import SIZE, Tower, log_loss, make_rows, replicate, stream, train

EVERY, BATCHES = 50, 128


def validate(module, batches):
    with torch.set_grad_enabled(BAD):
        scores = [module(features) for features, _ in batches]
        return log_loss(torch.cat(scores), torch.cat([labels for _, labels in batches])).item()


@pytest.mark.period(EVERY)
def test_validation_graph(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)
    held_out, steps = [make_rows(1000 + i) for i in range(BATCHES)], 0

    def step():
        nonlocal steps
        train(model, optimizer, next(batches))
        steps += 1
        if steps % EVERY == 0:
            validate(model.module, held_out)

    recbench(step, samples=SIZE, cycle=4)
