"""Noise for a batch's histories is drawn in NumPy's default float64, which promotes the rest of the
preprocessing until its result is cast back.

Source: https://github.com/gazprom-neft/seismiqb/pull/19
"""

import numpy as np
import torch
from switch import BAD
from tower import SIZE, WIDTH, Tower, make_rows, replicate, train

EVENTS = 40


def augment(history, rng):
    noise = rng.random(history.shape, dtype=np.float64 if BAD else np.float32)
    noisy = np.log1p(history + 0.1 * noise)
    scaled = (noisy - noisy.mean()) / noisy.std()
    return torch.from_numpy(scaled.mean(axis=1)).float()


def test_double_noise(recbench):
    model, optimizer = replicate(Tower())
    rng = np.random.default_rng(recbench.rank)
    history = rng.random((SIZE, EVENTS, WIDTH), dtype=np.float32)
    _, labels = make_rows(recbench.rank)
    recbench(lambda: train(model, optimizer, (augment(history, rng), labels)), samples=SIZE)
