"""DataLoader workers are forked, and load their vocabulary, again for each epoch of 50 batches."""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, make_batch, train
from switch import BAD


class Clicks(torch.utils.data.Dataset):
    vocabulary = None

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if self.vocabulary is None:  # Each worker builds its own, on first use.
            self.vocabulary = {f"item-{i}": i for i in range(1_000_000)}
        return make_batch(index)


def epochs(loader):
    while True:
        yield from loader


@pytest.mark.period(50)
def test_loader(recbench, shard):
    loader = torch.utils.data.DataLoader(
        Clicks(),
        batch_size=None,
        num_workers=1,
        persistent_workers=not BAD,
    )
    model, batches = shard(Ranker()), epochs(loader)
    optimizer = dense_optimizer(model)

    def step():
        batch = next(batches)
        train(model, optimizer, batch)

    recbench(step, samples=SIZE)
