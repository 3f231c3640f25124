"""FSDP2 in place of DistributedDataParallel, for all that is not an embedding table."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torchrec.distributed.model_parallel import DataParallelWrapper, DistributedModelParallel
from torchrec.distributed.types import ShardedModule, ShardingEnv

from pytest_recbench.errors import UnsupportedError


class FullyShardedDense(DataParallelWrapper):  # type: ignore[misc]
    """Makes one FSDP2 unit of each of the largest modules that hold no sharded table."""

    def wrap(self, dmp: DistributedModelParallel, env: ShardingEnv, device: torch.device) -> None:
        parts = list(_dense_parts(dmp.module.to(device)))
        if not parts:
            raise UnsupportedError("dense_sharding fsdp2: the model has no dense layers")
        mesh = DeviceMesh.from_group(env.process_group, device.type)
        for part in parts:
            # Each part is a root, and by default a root keeps its whole weights until backward.
            fully_shard(part, mesh=mesh, reshard_after_forward=True)


def _dense_parts(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, ShardedModule):
        return
    # FSDP2 gathers weights in `forward`, which containers do not have.
    container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if container or any(isinstance(inner, ShardedModule) for inner in module.modules()):
        for name, _ in module.named_parameters(recurse=False):
            raise UnsupportedError(
                f"dense_sharding fsdp2 cannot shard {type(module).__name__}.{name}, since that "
                "module also holds tables. Move the parameter into a module of its own"
            )
        for child in module.children():
            yield from _dense_parts(child)
    elif next(module.parameters(), None) is not None:
        yield module
