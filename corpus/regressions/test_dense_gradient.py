"""An item table loses `sparse=True`, so every step reduces and updates all of its rows.

Source: https://github.com/pytorch/pytorch/issues/5309
"""

import torch
from switch import BAD
from torch import nn
from tower import SIZE, WIDTH, Tower, log_loss, replicate

ITEMS = 30_000


class ItemTower(Tower):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH, sparse=not BAD)

    def forward(self, ids):
        embedded = self.items(ids)
        return super().forward(embedded)


def test_dense_gradient(recbench):
    model, optimizer = replicate(ItemTower())
    g = torch.Generator().manual_seed(recbench.rank)
    ids, labels = torch.randint(ITEMS, (SIZE,), generator=g), torch.rand(SIZE, generator=g).round()

    def step():
        optimizer.zero_grad()
        loss = log_loss(model(ids), labels)
        loss.backward()
        optimizer.step()

    recbench(step, samples=SIZE)
