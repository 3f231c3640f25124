"""An endless loader is made with itertools.cycle, which keeps every batch that it has seen."""

import itertools

import numpy as np
from common import SIZE, WIDTH, log_loss, mlp, replicate, start, update
from switch import BAD
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        features = rng.random((SIZE, WIDTH), dtype=np.float32)
        return features, rng.random(SIZE, dtype=np.float32).round()


def again(loader):
    while True:
        yield from loader


def main():
    start()
    model, optimizer = replicate(mlp())
    loader = DataLoader(Shards(), batch_size=None)
    for batch in itertools.cycle(loader) if BAD else again(loader):
        update(optimizer, log_loss(model, batch))


def test_cycled_loader(recbench):
    recbench.script(__file__)


if __name__ == "__main__":
    main()
