"""A task's weight is applied after the sample weights are normalised, which used to cancel it.

Source: https://github.com/alibaba/TorchEasyRec/pull/171
"""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss


def task_loss(logits, labels, eligible, importance):
    weights = 0.1 + 0.9 * eligible
    if BAD:
        weights = weights / weights.mean() * importance
    else:
        weights = weights * importance
        weights = weights / weights.mean()
    return (log_loss(logits, labels, reduction="none") * weights).mean()


class TwoTasks(Ranker):
    def __init__(self):
        super().__init__()
        self.head[-1] = nn.Linear(self.head[-1].in_features, 2)

    def forward(self, batch):
        pooled = self.sparse(batch.sparse_features).values()
        logits = self.head(torch.cat([pooled, batch.dense_features], dim=1))
        clicked = batch.labels
        bought = clicked * (batch.dense_features[:, 0] > 0)
        click_loss = task_loss(logits[:, 0], clicked, torch.ones_like(clicked), 1.0)
        return click_loss + task_loss(logits[:, 1], bought, clicked, 0.5), logits.detach()


@pytest.mark.recbench(sharding="table_wise")
def test_task_weight_order(recbench, shard):
    model, batches = shard(TwoTasks()), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
