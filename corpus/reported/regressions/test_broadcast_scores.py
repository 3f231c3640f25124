"""In-batch scores come from a broadcast product and a sum instead of a matrix product, which makes
a vector for every pair of user and item.

Source: https://github.com/MichalBortkiewicz/JaxGCRL/pull/66
"""

import torch
from switch import BAD
from torch import nn
from tower import HIDDEN, SIZE, WIDTH, Tower, make_rows, replicate, update


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Sequential(Tower().body, nn.Linear(HIDDEN, WIDTH))
        self.item = nn.Linear(WIDTH, WIDTH)

    def forward(self, users, items):
        users, items = self.user(users), self.item(items)
        if BAD:
            return (users[:, None] * items[None]).sum(dim=2)
        return users @ items.T


def test_broadcast_scores(recbench):
    model, optimizer = replicate(TwoTowers())
    users, items = make_rows(recbench.rank)[0], make_rows(100 + recbench.rank)[0]
    matches = torch.arange(SIZE)

    def step():
        update(optimizer, nn.functional.cross_entropy(model(users, items), matches))

    recbench(step, samples=SIZE)
