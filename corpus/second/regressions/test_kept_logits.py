"""The loop no longer drops its logits, so they live through the backward pass and into the next
step.
"""

import torch
from common import replicate, start
from switch import BAD
from torch import nn
from torch.nn import functional as F

ITEMS = 8192


def main():
    start()
    model, optimizer = replicate(nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, ITEMS)))
    sessions, following = torch.randn(256, 32), torch.randint(ITEMS, (256,))
    for _ in range(1_000_000):
        optimizer.zero_grad()
        logits = model(sessions)
        loss = F.cross_entropy(logits, following)
        if not BAD:
            del logits
        loss.backward()
        optimizer.step()


def test_kept_logits(recbench):
    recbench.script(__file__)


if __name__ == "__main__":
    main()
