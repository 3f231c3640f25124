"""The built-in table-wise DLRM step, written with TorchRec alone."""

import itertools

import torch
import torch.distributed as dist
import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain


def by_hand(pipelined):
    tables = [
        torchrec.EmbeddingBagConfig(10_000, 64, name=f"t{n}", feature_names=[f"f{n}"])
        for n in range(8)
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    module = DLRMTrain(DLRM(bags, 13, [256, 128, 64], [512, 512, 256, 128, 1]))
    sharders = [EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.01})]
    constraint = ParameterConstraints(["table_wise"], pooling_factors=[8])
    constraints = {table.name: constraint for table in tables}
    planner = EmbeddingShardingPlanner(Topology(2, "cpu"), 256, constraints=constraints)
    plan = planner.collective_plan(module, sharders, dist.group.WORLD)
    model = DistributedModelParallel(module, plan=plan, sharders=sharders)
    dense = [weight for name, weight in model.named_parameters() if "sparse_arch" not in name]
    optimizer = torch.optim.SGD(dense, lr=0.01)

    def batch():
        ids, lengths = torch.randint(10_000, (8 * 256 * 8,)), torch.full((8 * 256,), 8).int()
        keys = [f"f{n}" for n in range(8)]
        sparse = torchrec.KeyedJaggedTensor.from_lengths_sync(keys, ids, lengths)
        return Batch(torch.rand(256, 13), sparse, torch.randint(2, (256,)).float())

    batches = itertools.cycle([batch() for _ in range(4)])
    if pipelined:
        pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
        return lambda: pipeline.progress(batches)

    def step():
        optimizer.zero_grad()
        model(next(batches))[0].backward()
        optimizer.step()

    return step
