"""A `.contiguous()` that looked needless is removed, and the blocks that follow work on a
transposed stream.
"""

import torch
from common import replicate, update
from switch import BAD
from torch import nn


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(16, 64, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
            for _ in range(3)
        )

    def forward(self, events):
        stream = self.stem(events).transpose(1, 2)
        stream = stream if BAD else stream.contiguous()
        for block in self.blocks:
            stream = stream + block(stream)
        return stream.square().mean()


def test_lost_contiguous(recbench):
    torch.manual_seed(0)
    (model, optimizer), events = replicate(Mixer()), torch.randn(32, 16, 128)
    recbench(lambda: update(optimizer, model(events)))
