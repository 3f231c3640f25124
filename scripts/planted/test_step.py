"""The benchmark that the study gates. The study writes `chosen.py` beside it."""

import os

import pytest
import torch
import torch.distributed as dist
from chosen import AMOUNT, KIND
from plants import Plant


@pytest.mark.parametrize("trial", range(int(os.environ["TRIALS"])))
@pytest.mark.recbench(model=os.environ["MODEL"], sharding="table_wise")
def test_step(recbench, train_step, sharded_model, trial):
    counted = KIND if AMOUNT else None
    metrics = torch.zeros(2**18 * (2 if counted == "payload" else 1))
    if counted == "copy":
        layer = sharded_model.module.model.model.over_arch.model[0]._mlp[0]
        layer.register_forward_hook(lambda module, inputs, output: output.clone())

    def step():
        loss = train_step()
        if os.environ["COUNTING"] == "1":
            dist.all_reduce(metrics)
        if counted == "all-reduce":
            dist.all_reduce(loss)
        if counted == "read":
            loss.item()

    recbench(Plant(KIND, AMOUNT).into(step), samples=256)
