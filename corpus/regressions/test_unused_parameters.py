"""DDP is told to find unused parameters, and there are none. Every step searches the graph,
and the ranks exchange what they found.

Source: https://github.com/Lightning-AI/pytorch-lightning/issues/11003
"""

from switch import BAD
from torch import nn
from tower import SIZE, WIDTH, log_loss, replicate, stream


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(32))
        self.out = nn.Linear(WIDTH, 1)

    def forward(self, features):
        hidden = features
        for layer in self.layers:
            hidden = hidden + 0.1 * layer(hidden).relu()
        return self.out(hidden).squeeze(1)


def test_unused_parameters(recbench):
    model, optimizer = replicate(Deep(), find_unused_parameters=BAD)
    batches = stream(recbench.rank)

    def step():
        features, labels = next(batches)
        optimizer.zero_grad()
        loss = log_loss(model(features), labels)
        loss.backward()
        optimizer.step()

    recbench(step, samples=SIZE, cycle=4)
