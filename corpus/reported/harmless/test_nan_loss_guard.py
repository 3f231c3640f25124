"""Every step checks its loss, and stops the training if it is NaN.

Source: https://github.com/mosaicml/composer/pull/2704
"""

from switch import BAD
from tower import SIZE, Tower, log_loss, replicate, stream, update


def test_nan_loss_guard(recbench):
    model, optimizer = replicate(Tower())
    batches = stream(recbench.rank)

    def step():
        features, labels = next(batches)
        loss = log_loss(model(features), labels)
        if BAD and loss.isnan().any():
            raise FloatingPointError("the training diverged")
        update(optimizer, loss)

    recbench(step, samples=SIZE, cycle=4)
