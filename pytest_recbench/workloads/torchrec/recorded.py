"""Batches from the user's own click log."""

from collections.abc import Sequence

import torch
from torchrec import KeyedJaggedTensor

from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec import criteo
from pytest_recbench.workloads.torchrec.data import RING, Batch


def read_batches(settings: Settings, rank: int, world_size: int) -> tuple[list[Batch], str]:
    """Each rank takes the next lines of the file. Also returns a digest of all that were taken."""
    assert settings.data is not None
    specs, size = table_specs(settings), settings.batch_size
    rows = {feature: spec.ids for spec in specs for feature in spec.features}
    if conflict := _conflict(settings, len(rows)):
        raise RecbenchError(f"data={settings.data.name}: a Criteo file {conflict}")
    share = RING * size
    own = range(rank * share, (rank + 1) * share)
    samples, digest = criteo.read_samples(settings.data, own, world_size * share)
    return [_batch(samples[start : start + size], rows) for start in range(0, share, size)], digest


def _conflict(settings: Settings, sparse_features: int) -> str | None:
    """What about a Criteo file, if anything, does not suit the settings."""
    if sparse_features > criteo.CATEGORIES:
        return f"has {criteo.CATEGORIES} sparse features, not {sparse_features}"
    if settings.dense_features != criteo.DENSE:
        return f"has {criteo.DENSE} dense features"
    if any(spec.weighted for spec in table_specs(settings)):
        return "has no weighted features"
    if (
        settings.distribution != "uniform"
        or settings.bag_lengths != "fixed"
        or settings.variable_batch
    ):
        return "brings its own ids and bags; drop distribution, bag_lengths and variable_batch"
    return None


def _batch(samples: Sequence[criteo.Sample], rows: dict[str, int]) -> Batch:
    cells = [
        (sample.categories[column], count)
        for column, count in enumerate(rows.values())
        for sample in samples
    ]
    return Batch(
        dense_features=torch.tensor([sample.dense for sample in samples]),
        sparse_features=KeyedJaggedTensor.from_lengths_sync(
            keys=list(rows),
            values=torch.tensor(
                [id_ % n for id_, n in cells if id_ is not None], dtype=torch.int64
            ),
            lengths=torch.tensor([id_ is not None for id_, _ in cells], dtype=torch.int32),
        ),
        labels=torch.tensor([sample.label for sample in samples]),
    )
