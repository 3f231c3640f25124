"""The mean of a feature's unpooled embeddings becomes zero, instead of NaN, for a row with no IDs.

Source: https://github.com/alibaba/TorchEasyRec/pull/104
"""

import pytest
import torch
from shop import DIM, FEATURES, ROWS, SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torchrec import EmbeddingCollection, EmbeddingConfig

*POOLED, TAGS = FEATURES


class Tagged(Ranker):
    def __init__(self):
        super().__init__(tables={f"t_{name}": [name] for name in POOLED})
        table = EmbeddingConfig(
            name="t_tags", feature_names=[TAGS], num_embeddings=ROWS, embedding_dim=DIM
        )
        self.tags = EmbeddingCollection([table], device=torch.device("meta"))
        _apply_optimizer_in_backward(torch.optim.SGD, self.tags.parameters(), {"lr": 0.01})

    def forward(self, batch):
        pooled = self.sparse(batch.sparse_features).values()
        tags = self.tags(batch.sparse_features)[TAGS]
        means = torch.segment_reduce(tags.values(), "mean", lengths=tags.lengths())
        if BAD:
            means = means.nan_to_num()
        logits = self.head(torch.cat([pooled, means, batch.dense_features], dim=1)).squeeze(1)
        return log_loss(logits, batch.labels), logits.detach()


@pytest.mark.recbench(sharding="table_wise")
def test_empty_bag_mean(recbench, shard):
    model, batches = shard(Tagged()), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
