"""Copied into a project: the unsharded model, to compare a sharded one with."""

import pytest
import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from pytest_recbench.workloads.torchrec.data import make_batches
from pytest_recbench.workloads.torchrec.models import build_model, materialise
from pytest_recbench.workloads.torchrec.training import WithLoss

SMALL = pytest.mark.recbench(
    tables=3,
    rows=50,
    embedding_dim=16,
    batch_size=8,
    pooling_factor=2,
    optimizer={"lr": 0.1},
    dense_optimizer={"lr": 0.1},
)


def pieces(sharded, whole):
    if isinstance(sharded, DTensor):
        local = sharded.to_local()
        if hasattr(local, "local_offsets"):  # TorchRec's wrapper around several shards
            # A rank without a shard still has one offset.
            shards = zip(local.local_shards(), local.local_offsets(), strict=False)
            return [(s, whole[r : r + s.size(0), c : c + s.size(1)]) for s, (r, c) in shards]
        size = -(-len(whole) // sharded.device_mesh.size())
        return [(local, whole[sharded.device_mesh.get_local_rank() * size :][:size])]
    if not isinstance(sharded, ShardedTensor):
        return [(sharded, whole)]

    def region(shard):
        (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        return whole[row : row + rows, column : column + columns]

    return [(shard.tensor, region(shard)) for shard in sharded.local_shards()]


def plan_of(model):
    return {name: table for tables in model.plan.plan.values() for name, table in tables.items()}


def without_shared_bags(batch):
    """A variable batch, with every sample's bag written out."""
    for name in ("sparse_features", "weighted_features"):
        features = getattr(batch, name)
        if features is None or not features.variable_stride_per_key():
            continue
        keys, shared = features.inverse_indices()
        ids, weights = [], []
        for key, indices in zip(keys, shared, strict=True):
            ids += [features[key].to_dense()[index] for index in indices]
            if features.weights_or_none() is not None:
                weights += [features[key].to_dense_weights()[index] for index in indices]
        lengths = torch.tensor([len(bag) for bag in ids])
        weights = torch.cat(weights) if weights else None
        setattr(batch, name, type(features)(keys, torch.cat(ids), weights, lengths))
    return batch


class Twin:
    """Gives the sharded model its own weights, and takes every rank's batches."""

    def __init__(self, recbench, sharded_model):
        torch.manual_seed(1)
        self.rank, settings = recbench.rank, recbench.settings
        self.model = WithLoss(materialise(build_model(settings), torch.device("cpu")))
        state = {k.replace("._orig_mod", ""): v for k, v in sharded_model.state_dict().items()}
        own = self.model.state_dict()
        self.pairs = [pair for name, whole in own.items() for pair in pieces(state[name], whole)]
        for piece, whole in self.pairs:
            piece.copy_(whole)
        named = dict(self.model.named_parameters())
        self.dense = {
            name: w for name, w in named.items() if "embedding" not in name.split(".")[-3]
        }
        self.tables = [weight for name, weight in named.items() if name not in self.dense]
        self._start = [table.clone() for table in self.tables]
        self._rings = [
            list(map(without_shared_bags, make_batches(settings, rank)))
            for rank in range(recbench.world_size)
        ]

    def losses(self, step):
        return [self.model(ring[step % len(ring)])[0] for ring in self._rings]

    def check_training(self, losses, optimizers=None, tolerance=1e-5):
        """That `losses`, and the weights after them, are those of training this model."""
        optimizers = optimizers or [torch.optim.SGD(self.model.parameters(), lr=0.1)]
        for step, loss in enumerate(losses):
            self.model.zero_grad()
            expected = self.losses(step)
            (sum(expected) / len(expected)).backward()
            for optimizer in optimizers:
                optimizer.step()
            torch.testing.assert_close(loss, expected[self.rank].detach(), atol=tolerance, rtol=0)
        changes = [now - then for now, then in zip(self.tables, self._start, strict=True)]
        moved = min(change.abs().max().item() for change in changes)
        assert moved > 1e-6
        for piece, whole in self.pairs:
            torch.testing.assert_close(
                piece, whole, atol=max(moved / 10, tolerance / 10), rtol=1e-4
            )
