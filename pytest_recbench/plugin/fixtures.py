"""Declares the public fixtures in every pytest, and tells which tests run on ranks.

The fixtures' values exist on ranks only. Each asks for a private fixture that is registered there,
by `rank.hooks` or `workloads.fixtures`. The built-in ones depend on private names alone, so a
user's own `batches` cannot leak into `train_step`.
"""

from __future__ import annotations

from typing import Any

import pytest

from pytest_recbench._compat import pytest_internals

ON_RANK = pytest.StashKey[bool]()
"""Present in the config of a rank's pytest."""


def _from_rank(request: pytest.FixtureRequest) -> Any:
    __tracebackhide__ = True
    if ON_RANK not in request.config.stash:
        pytest.fail(
            "recbench's fixtures exist on ranks only, and this test asks for one too late to be "
            "sent there. Mark it with @pytest.mark.recbench.",
            pytrace=False,
        )
    return request.getfixturevalue(f"_recbench_{request.fixturename}")


@pytest.fixture
def recbench(request: pytest.FixtureRequest) -> Any:
    """Measures a step on every rank and gates it: `recbench(step, samples=512)`."""
    return _from_rank(request)


@pytest.fixture(scope="session")
def process_group(request: pytest.FixtureRequest) -> Any:
    """The default process group, ready to use: NCCL on GPUs, gloo on CPUs."""
    return _from_rank(request)


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Any:
    """An empty folder for this test, the same one on every rank."""
    return _from_rank(request)


@pytest.fixture
def shard(request: pytest.FixtureRequest) -> Any:
    """Shards a module by the test's settings, and returns the DistributedModelParallel."""
    return _from_rank(request)


@pytest.fixture
def sharded_model(request: pytest.FixtureRequest) -> Any:
    """The built-in model that the settings describe, sharded. Maps a batch to (loss, output)."""
    return _from_rank(request)


@pytest.fixture
def batches(request: pytest.FixtureRequest) -> Any:
    """This rank's seeded batches for the built-in model, on its device."""
    return _from_rank(request)


@pytest.fixture
def train_step(request: pytest.FixtureRequest) -> Any:
    """The built-in model's training on the next batch, in the pipeline that the settings name."""
    return _from_rank(request)


@pytest.fixture
def infer_step(request: pytest.FixtureRequest) -> Any:
    """The built-in model's logits for the next batch, from quantized tables."""
    return _from_rank(request)


@pytest.fixture
def collective(request: pytest.FixtureRequest) -> Any:
    """A step that runs the collective that the settings describe, whose result was checked."""
    return _from_rank(request)


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Any:
    """A step that repeats the communication in the file or folder that `trace` names."""
    return _from_rank(request)


def our_fixtures(item: pytest.Item) -> set[str]:
    """Return the recbench fixtures that the test uses, except those a user's fixture replaces."""
    definitions = pytest_internals.fixture_definitions(item)
    used = set()
    for name in PUBLIC_FIXTURES.intersection(definitions):
        for definition in reversed(definitions[name]):
            if getattr(definition.func, "__module__", None) == __name__:
                used.add(name)
            if name not in definition.argnames:  # an override may build on the one it hides
                break
    return used


def is_distributed(item: pytest.Item) -> bool:
    """Tell whether the test runs on ranks: it has the marker, or uses a recbench fixture."""
    return item.get_closest_marker("recbench") is not None or bool(our_fixtures(item))


MODEL_FIXTURES = frozenset({"shard", "sharded_model", "batches", "train_step", "infer_step"})
COMMUNICATION_FIXTURES = frozenset({"collective", "replay"})
PUBLIC_FIXTURES = (
    MODEL_FIXTURES | COMMUNICATION_FIXTURES | {"recbench", "process_group", "shared_tmp_path"}
)
