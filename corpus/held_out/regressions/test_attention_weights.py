"""Attention over a user's history loses `need_weights=False`, and with it the fused kernel.

Source: https://github.com/lyuwenyu/RT-DETR/issues/678
"""

import torch
from switch import BAD
from torch import nn
from tower import WIDTH, Tower, replicate, train

USERS, EVENTS = 4, 256


class HistoryTower(Tower):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=4, batch_first=True)

    def forward(self, events):
        mixed, _ = self.attention(events, events, events, need_weights=BAD)
        return super().forward(mixed.mean(dim=1))


def test_attention_weights(recbench):
    model, optimizer = replicate(HistoryTower())
    g = torch.Generator().manual_seed(recbench.rank)
    batch = torch.randn(USERS, EVENTS, WIDTH, generator=g), torch.rand(USERS, generator=g).round()
    recbench(lambda: train(model, optimizer, batch), samples=USERS)
