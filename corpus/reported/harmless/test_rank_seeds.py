"""Once the model is built, each rank takes a seed of its own, so that their random masks differ.

Source: https://github.com/goodfire-ai/spd/pull/412
"""

import torch
from switch import BAD
from torch import distributed as dist
from tower import SIZE, Tower, replicate, stream, train

SEED = 7


def test_rank_seeds(recbench):
    torch.manual_seed(SEED)
    module = Tower()
    if BAD:
        for parameter in module.parameters():
            dist.broadcast(parameter.detach(), src=0)
        torch.manual_seed(SEED * dist.get_world_size() + recbench.rank)
    model, optimizer = replicate(module)
    batches = stream(recbench.rank)

    def step():
        features, labels = next(batches)
        kept = torch.rand_like(features) > 0.1
        train(model, optimizer, (features * kept, labels))

    recbench(step, samples=SIZE, cycle=4)
