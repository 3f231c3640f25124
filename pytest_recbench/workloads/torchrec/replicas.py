"""2D parallel: each table is sharded within a group of ranks, and copied to every group."""

import contextlib
from typing import Any

import torch
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from pytest_recbench._compat.dmp_collection import building_on_cpu
from pytest_recbench.errors import UnsupportedError
from pytest_recbench.settings.vocabulary import Settings

_SYNCED_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")


def group_layout(settings: Settings, world_size: int) -> tuple[int, int]:
    """How many ranks share one copy of the tables, and how many of those are on one host."""
    replicas, local = settings.replicas, get_local_size(world_size)
    if world_size % replicas:
        raise UnsupportedError(f"replicas={replicas} must divide the number of ranks, {world_size}")
    if replicas > 1 and settings.optimizer.name not in _SYNCED_OPTIMIZERS:
        raise UnsupportedError(
            f"replicas cannot run with optimizer {settings.optimizer.name}, whose state TorchRec "
            f"cannot average; {', '.join(_SYNCED_OPTIMIZERS)} can"
        )
    # TorchRec deals neighbouring ranks to different groups.
    return world_size // replicas, 1 if local % replicas else local // replicas


def replicate(
    module: nn.Module,
    env: ShardingEnv,
    device: torch.device,
    plan: ShardingPlan,
    layout: tuple[int, int],
    **options: Any,
) -> DMPCollection:
    size, per_host = layout
    with building_on_cpu() if device.type == "cpu" else contextlib.nullcontext():
        return DMPCollection(
            module,
            device,
            plan,
            env.world_size,
            size,
            env.process_group,
            node_group_size=per_host,
            **options,
        )
