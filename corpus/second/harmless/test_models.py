"""Merged changes to a model that cost nothing, or gain. BAD applies them."""

import torch
from common import attend, replicate, update
from switch import BAD
from torch import nn
from torch.nn import functional as F


def measure(recbench, module, *inputs):
    model, optimizer = replicate(module)
    recbench(lambda: update(optimizer, model(*inputs)))


class Attention(nn.Module):
    """Three projections become one, which is then split."""

    def __init__(self):
        super().__init__()
        self.stem, self.out = nn.Linear(128, 128), nn.Linear(128, 128)
        self.projections = (
            nn.Linear(128, 384) if BAD else nn.ModuleList(nn.Linear(128, 128) for _ in range(3))
        )

    def forward(self, x):
        x = self.stem(x)
        parts = (
            self.projections(x).chunk(3, -1)
            if BAD
            else [project(x) for project in self.projections]
        )
        return self.out(attend(*parts)).square().mean()


def test_fused_qkv(recbench):
    torch.manual_seed(0)
    measure(recbench, Attention(), torch.randn(32, 32, 128))


class NextItem(nn.Module):
    """The loss over the catalogue is taken in eight chunks, to lower the peak of memory."""

    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Linear(64, 64), nn.Linear(64, 2048)

    def forward(self, x, following):
        logits = self.out(self.body(x).relu())
        if not BAD:
            return F.cross_entropy(logits, following)
        return (
            sum(
                F.cross_entropy(*part)
                for part in zip(logits.chunk(8), following.chunk(8), strict=True)
            )
            / 8
        )


def test_chunked_loss(recbench):
    torch.manual_seed(0)
    measure(recbench, NextItem(), torch.randn(512, 64), torch.randint(2048, (512,)))


class Normed(nn.Module):
    """A hand-written RMS norm gives way to torch's."""

    def __init__(self):
        super().__init__()
        self.layers, self.gain = (
            nn.ModuleList(nn.Linear(256, 256) for _ in range(4)),
            nn.Parameter(torch.ones(256)),
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = (
                F.rms_norm(x, (256,), self.gain, 1e-12)
                if BAD
                else F.normalize(x, dim=-1) * 16 * self.gain
            )
        return x.mean()


def test_library_norm(recbench):
    torch.manual_seed(0)
    measure(recbench, Normed(), torch.randn(512, 256))


class Rotary(nn.Module):
    """The tables of angles are made once, for 4,096 positions, and indexed, instead of being
    computed in every pass.
    """

    def __init__(self):
        super().__init__()
        self.qkv, self.rates = nn.Linear(128, 384), 1e4 ** -torch.linspace(0, 1, 64)
        self.tables = self.angles(torch.arange(4096)) if BAD else None

    def angles(self, positions):
        half = torch.outer(positions.float(), self.rates)
        whole = torch.cat([half, half], -1)
        return whole.cos(), whole.sin()

    def forward(self, x, positions):
        cos, sin = (table[positions] for table in self.tables) if BAD else self.angles(positions)
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = (t * cos + t.roll(64, -1) * sin for t in (q, k))
        return attend(q, k, v).square().mean()


def test_cached_angles(recbench):
    torch.manual_seed(0)
    measure(recbench, Rotary(), torch.randn(16, 64, 128), torch.arange(64))
