"""The values behind the built-in workloads' public fixtures. Only ranks load this plugin.

Each imports what it needs when a test asks for it, since a collective must run without TorchRec.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from pytest_recbench.rank.state import TestState


@pytest.fixture
def _recbench_shard(_recbench_state: TestState, _recbench_torchrec: None) -> Callable[..., Any]:
    from pytest_recbench.workloads.torchrec.sharding import shard_module

    def shard(
        module: Any,
        *,
        sharders: Any = None,
        constraints: Any = None,
        plan: Any = None,
        **dmp_kwargs: Any,
    ) -> Any:
        given = {"sharders": sharders, "constraints": constraints, "plan": plan}
        return shard_module(module, _recbench_state, **given, **dmp_kwargs)

    return shard


@pytest.fixture
def _recbench_sharded_model(_recbench_state: TestState, _recbench_torchrec: None) -> Any:
    from pytest_recbench.workloads.torchrec.training import build_sharded_model

    return build_sharded_model(_recbench_state)


@pytest.fixture
def _recbench_batches(_recbench_state: TestState, _recbench_torchrec: None) -> list[Any]:
    from pytest_recbench.workloads.torchrec.batches import batches_for_test

    return [
        batch.to(_recbench_state.world.device.torch) for batch in batches_for_test(_recbench_state)
    ]


@pytest.fixture
def _recbench_train_step(
    _recbench_sharded_model: Any, _recbench_state: TestState, request: pytest.FixtureRequest
) -> Iterator[Callable[[], Any]]:
    from pytest_recbench.workloads.torchrec.batches import batches_for_test
    from pytest_recbench.workloads.torchrec.training import TrainStep

    state = _recbench_state
    if state.usage.view.pipeline.name != "plain" and not state.world.device.uses_host_memory:
        # Keep the batches on the host, since a pipeline overlaps their copy to the GPU.
        batches = [batch.pin_memory() for batch in batches_for_test(state)]
    else:
        batches = request.getfixturevalue("_recbench_batches")
    step = TrainStep(_recbench_sharded_model, batches, state)
    with contextlib.closing(step):
        yield step


@pytest.fixture
def _recbench_infer_step(
    _recbench_batches: list[Any], _recbench_state: TestState
) -> Callable[[], Any]:
    from pytest_recbench.workloads.torchrec.inference import InferStep

    return InferStep(_recbench_batches, _recbench_state)


@pytest.fixture
def _recbench_groups(_recbench_state: TestState) -> Iterator[Any]:
    from pytest_recbench.workloads.collectives.subgroups import GroupMaker

    graphed = _recbench_state.usage.settings.cuda_graph
    with contextlib.closing(GroupMaker(_recbench_state.world, graphed=graphed)) as groups:
        yield groups


@pytest.fixture
def _recbench_collective(_recbench_groups: Any, _recbench_state: TestState) -> Callable[[], None]:
    from pytest_recbench.workloads.collectives.steps import CollectiveStep

    step = CollectiveStep(_recbench_state, _recbench_groups)
    step.check(step)
    return step


@pytest.fixture
def _recbench_replay(_recbench_groups: Any, _recbench_state: TestState) -> Callable[[], None]:
    from pytest_recbench.workloads.collectives.replay import ReplayStep

    return ReplayStep(_recbench_state, _recbench_groups)
