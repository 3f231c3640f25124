"""Building TorchRec's `DMPCollection` on the CPU. This module imports TorchRec.

Its constructor asserts that the device is CUDA, although gloo has all that it then uses.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection

from pytest_recbench._compat.distributed import shard_placement

_CPU = torch.device("cpu")


def place_on_cpu(plan: Any) -> None:
    """Move every shard of a `ShardingPlan` to the CPU, keeping its rank."""
    for tables in plan.plan.values():
        for table in tables.values():
            for shard in table.sharding_spec.shards if table.sharding_spec else ():
                shard.placement = shard_placement(shard.placement.rank(), _CPU)


@contextlib.contextmanager
def building_on_cpu() -> Iterator[None]:
    """Patch `DMPCollection` so that its assertion sees a CUDA device, and the rest the CPU."""
    construct, make_groups = DMPCollection.__init__, DMPCollection._create_process_groups
    construct_base = DistributedModelParallel.__init__

    @functools.wraps(construct)
    def past_the_assertion(self: Any, module: Any, device: Any, *args: Any, **kwargs: Any) -> None:
        with mock.patch.object(DistributedModelParallel, "__init__", base_on_cpu):
            construct(self, module, torch.device("cuda"), *args, **kwargs)

    def groups_on_cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._device = _CPU
        return make_groups(self, *args, **kwargs)

    def base_on_cpu(self: Any, module: Any, env: Any, _: Any, plan: Any, *args: Any) -> None:
        place_on_cpu(plan)
        construct_base(self, module, env, _CPU, plan, *args)

    with mock.patch.multiple(
        DMPCollection, __init__=past_the_assertion, _create_process_groups=groups_on_cpu
    ):
        yield
