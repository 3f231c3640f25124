"""The planted step under pytest-benchmark. The study writes `chosen.py` beside it."""

from chosen import AMOUNT, KIND
from plain import two_ranks


def test_step(benchmark):
    with two_ranks(KIND) as step:
        benchmark(step, AMOUNT)
