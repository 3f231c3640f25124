"""Users' weights are spread over their rows without `output_size`, which a GPU must then report."""

import torch
from switch import BAD
from tower import SIZE, Tower, log_loss, replicate, stream, update


def test_repeat_interleave(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)
    rows_of_user = torch.tensor([2, 6] * (SIZE // 8))
    by_user = 1 / rows_of_user

    def step():
        features, labels = next(batches)
        by_row = by_user.repeat_interleave(rows_of_user, output_size=None if BAD else SIZE)
        update(optimizer, log_loss(model(features), labels, weight=by_row))

    recbench(step, samples=SIZE, cycle=4)
