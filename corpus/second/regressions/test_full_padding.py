"""Histories are padded to the model's limit, instead of to the longest of the batch."""

import torch
from common import attend, replicate, update
from switch import BAD
from torch import nn

LIMIT = 64


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.qkv = nn.Embedding(1000, 64), nn.Linear(64, 192)
        self.mix = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))

    def forward(self, ids):
        return self.mix(attend(*self.qkv(self.items(ids)).chunk(3, -1))).square().mean()


def test_full_padding(recbench):
    torch.manual_seed(recbench.rank)
    model, optimizer = replicate(Encoder())

    def step():
        lengths = torch.randint(8, 40, (32,)) + torch.randint(24, (1,))
        width = LIMIT if BAD else int(lengths.max())
        ids = torch.randint(1, 1000, (32, width)) * (torch.arange(width) < lengths[:, None])
        update(optimizer, model(ids))

    recbench(step)
