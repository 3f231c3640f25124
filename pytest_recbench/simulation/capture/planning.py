"""Letting a program's own TorchRec planner plan for the simulated devices."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.types import ShardingPlan

from pytest_recbench.records.device_types import CPU, DeviceKind
from pytest_recbench.simulation.capture.shards import move_to_cpu


def install(device: DeviceKind, note: Callable[[str], None]) -> None:
    """For the rest of the process. A program that finds no GPU here would have found them there.

    `DistributedModelParallel` plans through the same two classes if it is given no plan.
    """
    describe, plan = Topology.__init__, EmbeddingShardingPlanner.plan
    signature = inspect.signature(describe)

    @functools.wraps(describe)
    def of_simulated_devices(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments["compute_device"] == CPU.name != device:
            call.arguments["compute_device"] = device
            note(f"the program's own planner was given {device} in place of cpu")
        describe(*call.args, **call.kwargs)

    @functools.wraps(plan)
    def runnable_plan(*args: Any, **kwargs: Any) -> ShardingPlan:
        made = plan(*args, **kwargs)
        move_to_cpu(made)
        return made

    Topology.__init__ = of_simulated_devices
    EmbeddingShardingPlanner.plan = runnable_plan
