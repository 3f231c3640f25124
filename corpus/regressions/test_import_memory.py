"""A table of item priors, 500 MiB large, is built at import instead of on first use."""

import functools

import numpy as np
import pytest
from switch import BAD
from tower import SIZE, Tower, replicate, stream, train


@functools.cache
def priors():
    return np.full(500 * 2**20 // 8, 0.5)


PRIORS = priors() if BAD else None


@pytest.mark.own_run
def test_import_memory(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
