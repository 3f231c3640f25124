"""Collections of metrics are called instead of updated, so they stop sharing their counts and
each computes a value for the batch, which nobody reads.

Source: https://github.com/Lightning-AI/torchmetrics/issues/1083
"""

from switch import BAD
from tower import SIZE, Tower, replicate, stream, train


def test_metric_forward(recbench):
    from torchmetrics import Accuracy, F1Score, MetricCollection, Precision, Recall, Specificity

    kinds = Accuracy, F1Score, Precision, Recall, Specificity
    collections = [
        MetricCollection([kind(task="binary", threshold=threshold) for kind in kinds])
        for threshold in (0.25, 0.5, 0.75)
    ]
    model, optimizer = replicate(Tower())
    batches = stream(recbench.rank)

    def step():
        batch = next(batches)
        _, logits = train(model, optimizer, batch)
        scores, labels = logits.sigmoid(), batch[1].long()
        for metrics in collections:
            if BAD:
                metrics(scores, labels)
            else:
                metrics.update(scores, labels)

    recbench(step, samples=SIZE, cycle=4)
