"""A watch-time likelihood validates its arguments again, so the host waits for a GPU's answers.

Source: https://github.com/leggedrobotics/rsl_rl/pull/69
"""

import torch
from switch import BAD
from torch.distributions import Normal
from tower import SIZE, Tower, replicate, stream, update


def test_validated_distribution(recbench):
    model, optimizer = replicate(Tower())
    batches, scale = stream(recbench.rank), torch.ones(())

    def step():
        features, watched = next(batches)
        mean = model(features)
        predicted = Normal(mean, scale, validate_args=BAD)
        loss = -predicted.log_prob(watched).mean()
        update(optimizer, loss)

    recbench(step, samples=SIZE, cycle=4)
