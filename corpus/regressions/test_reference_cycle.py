"""A step's record keeps one of its own bound methods, so its activations await the collector."""

from switch import BAD
from tower import SIZE, Tower, replicate, stream, train


class Record:
    def __init__(self, hidden):
        self.hidden = hidden.detach()
        if BAD:
            self.on_report = self.dead_share

    def dead_share(self):
        return (self.hidden == 0).float().mean()


class Recording(Tower):
    def forward(self, features):
        hidden = self.body(features)
        self.record = Record(hidden)
        return self.out(hidden).squeeze(1)


def test_reference_cycle(recbench):
    (model, optimizer), batches = replicate(Recording()), stream(recbench.rank)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
