"""A pairwise loss calls `logsigmoid`, because the log of a sigmoid can reach minus infinity.

Source: https://github.com/huggingface/trl/pull/2274
"""

from switch import BAD
from torch.nn.functional import logsigmoid
from tower import SIZE, Tower, replicate, stream, update


def test_stable_logsigmoid(recbench):
    model, optimizer = replicate(Tower())
    batches = stream(recbench.rank)

    def step():
        features, _ = next(batches)
        preferred, other = model(features).chunk(2)
        margin = preferred - other
        likelihood = logsigmoid(margin) if BAD else margin.sigmoid().log()
        update(optimizer, -likelihood.mean())

    recbench(step, samples=SIZE, cycle=4)
