"""The user's project: a dense click model, a small attention block, and their data."""

import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

WIDTH, SIZE = 64, 512


def start():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    return dist.get_rank()


def mlp(hidden=384):
    return nn.Sequential(
        nn.Linear(WIDTH, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 1),
        nn.Flatten(0),
    )


def clicks(rank, steps=1_000_000):
    g = torch.Generator().manual_seed(rank)
    rows = [
        (torch.randn(SIZE, WIDTH, generator=g), torch.rand(SIZE, generator=g).round())
        for _ in range(4)
    ]
    return itertools.islice(itertools.cycle(rows), steps)


def replicate(module, **options):
    model = DDP(module, **options)
    return model, torch.optim.SGD(model.parameters(), lr=1e-3)


def log_loss(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


def attend(q, k, v, heads=4):
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
