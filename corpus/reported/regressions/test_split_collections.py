"""Each pair of tables gets a collection of its own, and so its own exchanges between the ranks.

Source: https://github.com/DeepRec-AI/HybridBackend/issues/100
"""

import pytest
import torch
from shop import DIM, FEATURES, ROWS, SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

GROUPS = [FEATURES[i : i + 2] for i in range(0, 8, 2)] if BAD else [FEATURES]


def collection(names):
    tables = [
        EmbeddingBagConfig(name=name, feature_names=[name], num_embeddings=ROWS, embedding_dim=DIM)
        for name in names
    ]
    return EmbeddingBagCollection(tables, device=torch.device("meta"))


class Grouped(Ranker):
    def __init__(self):
        super().__init__()
        self.sparse = nn.ModuleList(collection(names) for names in GROUPS)
        apply_optimizer_in_backward(torch.optim.SGD, self.sparse.parameters(), {"lr": 0.01})

    def forward(self, batch):
        pooled = [group(batch.sparse_features).values() for group in self.sparse]
        logits = self.head(torch.cat([*pooled, batch.dense_features], dim=1)).squeeze(1)
        return log_loss(logits, batch.labels), logits.detach()


@pytest.mark.recbench(sharding="table_wise")
def test_split_collections(recbench, shard):
    model, batches = shard(Grouped()), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
