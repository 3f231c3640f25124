"""Letting a program plan for the simulated devices with TorchRec, and run that plan here."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ModuleSharder, ShardingPlan

from pytest_recbench._compat.dmp_collection import building_on_cpu, place_on_cpu
from pytest_recbench.errors import UnsupportedError
from pytest_recbench.rank.inspection import pipeline_classes
from pytest_recbench.records.device_types import CPU, DeviceKind
from pytest_recbench.simulation.capture.cuda_devices import construct_on_cpu, on_cpu
from pytest_recbench.workloads.torchrec.plan_checks import planned_tables

_never_undone = ExitStack()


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
        return _runnable(plan(*args, **kwargs))

    Topology.__init__ = of_simulated_devices
    EmbeddingShardingPlanner.plan = runnable_plan
    DistributedModelParallel.__init__ = _taking_any_plan(DistributedModelParallel.__init__)
    sharders = [ModuleSharder]
    for sharder in sharders:  # `shard_modules` calls these without a `DistributedModelParallel`.
        sharders += sharder.__subclasses__()
        if "shard" in vars(sharder):
            sharder.shard = _taking_any_plan(sharder.shard)
    construct_on_cpu(EmbeddingBagCollection, EmbeddingCollection, *pipeline_classes())
    _never_undone.enter_context(building_on_cpu())


def _taking_any_plan(function: Callable[..., Any]) -> Callable[..., Any]:
    """One that was written by hand, or loaded from a file, has not been through the planner."""

    @functools.wraps(function)
    def with_runnable_plan(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for value in (*args, *kwargs.values()):
            if isinstance(value, EmbeddingModuleShardingPlan):
                _runnable(ShardingPlan({"": value}))
            elif isinstance(value, ShardingPlan):
                _runnable(value)
        return function(*args, **kwargs)

    return on_cpu(with_runnable_plan)


def _runnable(plan: ShardingPlan) -> ShardingPlan:
    for name, planned in planned_tables(plan):
        if not planned.compute_kernel.startswith(("fused", "dense")):
            raise UnsupportedError(f"kernel {planned.compute_kernel} of {name} cannot be simulated")
    place_on_cpu(plan)
    return plan
