"""A moving average of the weights is rebuilt and loaded as a state dict, not blended in place.

Source: https://github.com/MakazhanAlpamys/Soup/issues/160
"""

import copy

import torch
from switch import BAD
from torch import nn
from tower import SIZE, WIDTH, Tower, replicate, train

ITEMS, DECAY = 40_000, 0.999


class ItemTower(Tower):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=True)

    def forward(self, ids):
        return super().forward(self.items(ids))


@torch.no_grad()
def blend(average, model):
    if BAD:
        old, new = average.state_dict(), model.state_dict()
        state = {key: DECAY * old[key] + (1 - DECAY) * new[key] for key in old}
        average.load_state_dict(state)
        return
    for old, new in zip(average.parameters(), model.parameters(), strict=True):
        old.lerp_(new, 1 - DECAY)


def test_average_by_state(recbench):
    model, optimizer = replicate(ItemTower())
    average = copy.deepcopy(model.module)
    g = torch.Generator().manual_seed(recbench.rank)
    batch = torch.randint(ITEMS, (SIZE,), generator=g), torch.rand(SIZE, generator=g).round()

    def step():
        train(model, optimizer, batch)
        blend(average, model.module)

    recbench(step, samples=SIZE)
