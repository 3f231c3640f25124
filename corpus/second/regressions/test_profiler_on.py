"""A profiling flag is left on, so the whole run is recorded by torch's profiler."""

import torch
from common import clicks, log_loss, replicate, start, update
from switch import BAD
from torch import nn


def main():
    rank = start()
    layers = [layer for _ in range(24) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model, optimizer = replicate(nn.Sequential(*layers, nn.Linear(64, 1), nn.Flatten(0)))
    with torch.autograd.profiler.profile(enabled=BAD, record_shapes=True):
        for batch in clicks(rank):
            update(optimizer, log_loss(model, batch))


def test_profiler_on(recbench):
    recbench.script(__file__)


if __name__ == "__main__":
    main()
