"""A constant table of item features becomes a buffer, which DDP broadcasts before every forward.

Source: https://github.com/ecmwf/anemoi-core/pull/1278
"""

import torch
from switch import BAD
from tower import SIZE, WIDTH, Tower, log_loss, replicate

ITEMS = 50_000


class ContentTower(Tower):
    def __init__(self):
        super().__init__()
        content = torch.randn(ITEMS, WIDTH, generator=torch.Generator().manual_seed(0))
        if BAD:
            self.register_buffer("content", content, persistent=False)
        else:
            self.content = content

    def forward(self, ids):
        return super().forward(self.content[ids])


def test_buffer_broadcast(recbench):
    model, optimizer = replicate(ContentTower())
    g = torch.Generator().manual_seed(recbench.rank)
    ids, labels = torch.randint(ITEMS, (SIZE,), generator=g), torch.rand(SIZE, generator=g).round()

    def step():
        optimizer.zero_grad()
        logits = model(ids)
        log_loss(logits, labels).backward()
        optimizer.step()

    recbench(step, samples=SIZE)
