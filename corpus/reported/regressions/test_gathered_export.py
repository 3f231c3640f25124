"""An export gathers the whole of every table on rank 0, where each rank used to write its shards.

Source: https://github.com/alibaba/TorchEasyRec/pull/177
"""

import pytest
import torch
from shop import SIZE, Ranker, dense_optimizer, stream, train
from switch import BAD
from torchrec.distributed.types import ShardedTensor

DIM, EVERY = 256, 40


def export(model, rank, path):
    tables = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, ShardedTensor):
            continue
        if BAD:
            tables[name] = torch.empty(value.size()) if rank == 0 else None
            value.gather(dst=0, out=tables[name])
        else:
            tables[name] = [local.tensor for local in value.local_shards()]
    torch.save(tables, path)


@pytest.mark.period(EVERY)
@pytest.mark.recbench(sharding="table_wise")
def test_gathered_export(recbench, shard, tmp_path):
    model, batches = shard(Ranker(dim=DIM, hidden=64)), stream(recbench.rank)
    optimizer, steps = dense_optimizer(model), 0

    def step():
        nonlocal steps
        train(model, optimizer, next(batches))
        if steps % EVERY == 0:
            export(model, recbench.rank, tmp_path / f"tables{recbench.rank}.pt")
        steps += 1

    recbench(step, samples=SIZE, cycle=4)
