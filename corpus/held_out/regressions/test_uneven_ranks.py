"""Sessions sorted by length are cut into one block for each rank, instead of being dealt in turn.
The total work is the same, but the last rank gets all the long ones and the others wait for it.

Source: https://github.com/Tencent-Hunyuan/UniRL/pull/45
"""

import torch
import torch.distributed as dist
from switch import BAD
from tower import Tower, log_loss, make_rows, replicate

SESSIONS = 32


def share(sessions, rank, ranks):
    if BAD:
        each = len(sessions) // ranks
        return sessions[rank * each : (rank + 1) * each]
    return sessions[rank::ranks]


def test_uneven_ranks(recbench):
    model, optimizer = replicate(Tower())
    sessions = [make_rows(i, size=2 + i**3 // 256) for i in range(SESSIONS)]

    def step():
        mine = share(sessions, recbench.rank, dist.get_world_size())
        features, labels = (torch.cat(column) for column in zip(*mine, strict=True))
        optimizer.zero_grad()
        loss = log_loss(model(features), labels)
        loss.backward()
        optimizer.step()

    recbench(step, samples=SESSIONS // dist.get_world_size())
