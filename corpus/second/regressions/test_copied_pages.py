"""The dataset's index becomes a list of strings. A forked worker copies each page of it that it
reads.
"""

import numpy as np
import torch
from common import WIDTH, log_loss, mlp, replicate, start, update
from switch import BAD
from torch.utils.data import DataLoader, Dataset

ROWS = 100_000


class Catalogue(Dataset):
    def __init__(self):
        texts = (str(row).zfill(500) for row in range(ROWS))
        self.texts = list(texts) if BAD else np.fromiter(texts, dtype="S500", count=ROWS)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return float(int(self.texts[index][-6:]) % 2)


def main():
    start()
    model, optimizer = replicate(mlp())
    features = torch.randn(512, WIDTH)
    loader = DataLoader(
        Catalogue(), batch_size=32, shuffle=True, num_workers=1, persistent_workers=True
    )
    for _ in range(1000):
        for labels in loader:
            update(optimizer, log_loss(model, (features, labels.float().repeat(16))))


def test_copied_pages(recbench):
    recbench.script(__file__)


if __name__ == "__main__":
    main()
