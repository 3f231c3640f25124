"""Each table is saved to its own file as a view, which writes all the tables each time."""

import pytest
import torch
from shop import Ranker
from switch import BAD


def save_tables(model, folder):
    for name, weight in model.state_dict().items():
        for part in weight.local_shards() if name.startswith("sparse") else []:
            rows = part.tensor if BAD else part.tensor.clone()
            torch.save(rows, folder / name)


@pytest.mark.recbench(sharding="table_wise")
def test_checkpoint(recbench, shard, tmp_path):
    model = shard(Ranker())
    recbench(lambda: save_tables(model, tmp_path))
