"""Models that the test shards by itself, as a training script does."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

ROWS, DIM = 100_000_000, 128


@pytest.mark.parametrize("planner", ["own", "default"])
def test_planner(recbench, planner):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    table = EmbeddingBagConfig(ROWS, DIM, "users", feature_names=["user"])
    model, plan = torch.nn.Sequential(EmbeddingBagCollection([table], device="meta")), None
    if planner == "own":
        planning = EmbeddingShardingPlanner(Topology(dist.get_world_size(), device.type))
        plan = planning.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    model = DistributedModelParallel(model, device=device, plan=plan)
    ids = KeyedJaggedTensor(["user"], torch.arange(8), lengths=torch.ones(8, dtype=torch.long))
    recbench(lambda: model(ids).values().sum().backward(), model=model)


def train_fully_sharded(recbench, width, layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    for module in (*model, model):
        fully_shard(module)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, width)

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    recbench(step)


def test_small_fsdp(recbench):
    train_fully_sharded(recbench, 64, 2)


def test_large_fsdp(recbench):
    train_fully_sharded(recbench, 4096, 16)
