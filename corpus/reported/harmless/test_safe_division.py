"""Sample weights are divided by their mean in a way that gives zeros if all of them are zero.

Source: https://github.com/alibaba/TorchEasyRec/pull/88
"""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss


class Weighted(Ranker):
    def forward(self, batch):
        pooled = self.sparse(batch.sparse_features).values()
        logits = self.head(torch.cat([pooled, batch.dense_features], dim=1)).squeeze(1)
        weights = batch.dense_features[:, 0].abs()
        weights = weights / weights.mean()
        if BAD:
            weights = weights.nan_to_num(0.0, 0.0, 0.0)
        losses = log_loss(logits, batch.labels, reduction="none")
        return (losses * weights).mean(), logits.detach()


@pytest.mark.recbench(sharding="table_wise")
def test_safe_division(recbench, shard):
    model, batches = shard(Weighted()), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
