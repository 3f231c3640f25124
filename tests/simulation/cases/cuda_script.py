"""A training script that was written for GPUs, and has no way to run without them."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.model_parallel import DMPCollection, get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.shard import shard_modules
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

ROWS, DIM, BATCH, WIDTH = 2**24, 128, 4096, 1024

assert torch.cuda.is_available()
assert torch.cuda.get_device_capability() == (9, 0)
rank = int(os.environ["LOCAL_RANK"])
device = torch.device(f"cuda:{rank}")
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
dist.barrier(device_ids=[rank])
size = dist.get_world_size()


class Ranker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        table = EmbeddingBagConfig(ROWS, DIM, "users", feature_names=["user"])
        self.bags = EmbeddingBagCollection([table], device=torch.device("meta"))
        apply_optimizer_in_backward(torch.optim.SGD, self.bags.parameters(), {"lr": 0.1})
        self.over = torch.nn.Linear(DIM, 1, device=device)

    def forward(self, ids):
        loss = self.over(self.bags(ids).values()).sum()
        return loss, loss.detach()


def ids():
    lengths = torch.ones(BATCH, dtype=torch.long)
    return KeyedJaggedTensor(["user"], torch.arange(BATCH), lengths=lengths).pin_memory()


def plan_for(model, ranks):
    memory = torch.cuda.get_device_properties(device).total_memory
    planner = EmbeddingShardingPlanner(Topology(ranks, "cuda", hbm_cap=memory))
    return planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)


def by_hand(model, ranks):
    tables = construct_module_sharding_plan(
        model.bags, {"users": row_wise()}, local_size=ranks, world_size=ranks, device_type="cuda"
    )
    return ShardingPlan({"bags": tables})


def pipelined(make_plan):
    model = Ranker()
    model = DistributedModelParallel(model, device=device, plan=make_plan(model, size))
    optimizer = torch.optim.SGD(model.module.over.parameters(), 0.1)
    pipeline, batches = TrainPipelineSparseDist(model, optimizer, device), iter(ids, None)
    while True:
        pipeline.progress(batches)


def two_dimensional():
    model = Ranker()
    model = DMPCollection(model, device, by_hand(model, 2), size, 2, dist.group.WORLD)
    optimizer = torch.optim.SGD(model.module.over.parameters(), 0.1)
    while True:
        model(ids().to(device, non_blocking=True))[0].backward()
        model.sync()
        optimizer.step()


def composed():
    model = Ranker()
    model = shard_modules(model, device=device, plan=by_hand(model, size))
    fully_shard(model.over)
    optimizer = torch.optim.SGD(model.over.parameters(), 0.1)
    while True:
        model(ids().to(device))[0].backward()
        optimizer.step()


def dense(wrap, *, half=False):
    with torch.device("cuda"):
        model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH))
    model = wrap(model.append(torch.nn.Linear(WIDTH, WIDTH).cuda()).to(rank))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(enabled=half)
    assert scaler.is_enabled() == half
    side, start = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
    while True:
        start.record()
        with torch.cuda.stream(side), torch.cuda.nvtx.range("load"):
            batch = torch.randn(BATCH, WIDTH, device="cuda") * torch.tensor([2.0], device=rank)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        with torch.autocast("cuda", enabled=half):
            loss = model(batch).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.cuda.synchronize()


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, device_ids=[rank])


{
    "planner": lambda: pipelined(plan_for),
    "by_hand": lambda: pipelined(by_hand),
    "composed": composed,
    "2d": two_dimensional,
    "ddp": lambda: dense(ddp),
    "half": lambda: dense(ddp, half=True),
    "fsdp": lambda: dense(lambda model: fully_shard(model, mesh=init_device_mesh("cuda", (size,)))),
}[sys.argv[1]]()
