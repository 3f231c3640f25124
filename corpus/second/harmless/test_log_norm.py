"""The line that is printed every 20 steps gains the gradient norm, which clipping had already
computed.
"""

import torch
from common import clicks, log_loss, mlp, replicate, start
from switch import BAD


def main():
    rank = start()
    model, optimizer = replicate(mlp())
    for number, batch in enumerate(clicks(rank)):
        optimizer.zero_grad()
        loss = log_loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if number % 20 == 0 and rank == 0:
            figures = {"loss": loss.item(), **({"norm": norm.item()} if BAD else {})}
            print(number, figures)


def test_log_norm(recbench):
    recbench.script(__file__)


if __name__ == "__main__":
    main()
