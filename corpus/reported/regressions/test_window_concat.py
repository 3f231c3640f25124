"""The window of an AUC metric is joined into one tensor at every update, not when it is computed.

Source: https://github.com/meta-pytorch/torchrec/pull/1544
"""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream
from switch import BAD
from torchrec.metrics.auc import AUCMetricComputation

WINDOW = 2_000_000


class WindowAUC(AUCMetricComputation):
    def update(self, **inputs):
        super().update(**inputs)
        if BAD:
            for pieces in self.predictions, self.labels, self.weights:
                pieces[:] = [torch.cat(pieces, dim=1)]


@pytest.mark.recbench(sharding="table_wise")
def test_window_concat(recbench, shard):
    model, batches = shard(Ranker()), stream(recbench.rank)
    optimizer = dense_optimizer(model)
    auc = WindowAUC(my_rank=recbench.rank, batch_size=SIZE, n_tasks=1, window_size=WINDOW)

    def record(scores, labels):
        weights = torch.ones(1, len(labels))
        auc.update(predictions=scores[None], labels=labels[None], weights=weights)

    # The window starts full, as it is for most of a job.
    record(torch.rand(WINDOW), torch.rand(WINDOW).round())

    def step():
        batch = next(batches)
        optimizer.zero_grad()
        loss, logits = model(batch)
        loss.backward()
        optimizer.step()
        record(logits.sigmoid(), batch.labels)

    recbench(step, samples=SIZE, cycle=4)
