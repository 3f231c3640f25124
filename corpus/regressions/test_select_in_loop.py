"""A history is indexed event by event instead of unbound. The backward pass of each index
fills a gradient as large as the whole history.

Source: https://github.com/pytorch/pytorch/pull/40884
"""

import torch
from switch import BAD
from torch import nn
from tower import SIZE, WIDTH, log_loss, replicate

EVENTS = 32


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)

    def forward(self, history):
        projected, state = self.project(history), 0
        events = [projected[i] for i in range(EVENTS)] if BAD else projected.unbind()
        for event in events:
            state = torch.tanh(0.5 * state + event)
        return self.out(state).squeeze(1)


def test_select_in_loop(recbench):
    model, optimizer = replicate(History())
    g = torch.Generator().manual_seed(recbench.rank)
    history = torch.randn(EVENTS, SIZE, WIDTH, generator=g)
    labels = torch.rand(SIZE, generator=g).round()

    def step():
        optimizer.zero_grad()
        loss = log_loss(model(history), labels)
        loss.backward()
        optimizer.step()

    recbench(step, samples=SIZE)
