"""The loss selects its valid rows by a mask, so a GPU must tell the host how many there are."""

from switch import BAD
from tower import SIZE, Tower, log_loss, replicate, stream, update


def masked_mean(losses, valid):
    if BAD:
        return losses[valid].mean()
    return (losses * valid).sum() / valid.sum()


def test_masked_loss(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)

    def step():
        features, labels = next(batches)
        losses = log_loss(model(features), labels, reduction="none")
        update(optimizer, masked_mean(losses, features[:, 0] > -1))

    recbench(step, samples=SIZE, cycle=4)
