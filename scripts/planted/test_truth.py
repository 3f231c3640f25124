"""What a plant costs in a plain loop. The study writes `chosen.py` beside it."""

import os
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from chosen import AMOUNT, KIND
from plants import Plant

TURNS, STEPS = 30, 8


@pytest.mark.recbench(model=os.environ["MODEL"], sharding="table_wise")
def test_truth(train_step):
    plant = Plant(KIND, 0)
    step, seconds = plant.into(train_step), {0: 0.0, AMOUNT: 0.0}
    for _ in range(STEPS):
        step()
    for plant.share in [0, AMOUNT] * TURNS:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        seconds[plant.share] += time.perf_counter() - start
    if dist.get_rank() == 0:
        Path("truth").write_text(f"{seconds[AMOUNT] / seconds[0] - 1:+.1%}")
