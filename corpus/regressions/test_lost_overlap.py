"""The ids pass through a helper inside forward, so SparseDist no longer pipelines the tables."""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream
from switch import BAD
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torchrec.distributed import TrainPipelineSparseDist


@torch.fx.wrap
def checked(ids):
    assert len(ids.keys()) == 8
    return ids


class Checking(Ranker):
    def ids(self, batch):
        if BAD:
            return checked(batch.sparse_features)
        return batch.sparse_features

    def forward(self, batch):
        pooled = self.sparse(self.ids(batch)).values()
        logits = self.head(torch.cat([pooled, batch.dense_features], dim=1)).squeeze(1)
        return log_loss(logits, batch.labels), logits.detach()


@pytest.mark.recbench(sharding="table_wise")
def test_lost_overlap(recbench, shard):
    model, batches = shard(Checking()), stream(recbench.rank)
    pipeline = TrainPipelineSparseDist(model, dense_optimizer(model), recbench.device)
    recbench(lambda: pipeline.progress(batches), samples=SIZE, cycle=4)
