"""The `Batch` type, and seeded synthetic batches that are made before timing starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchrec import KeyedJaggedTensor
from torchrec.datasets import utils

from pytest_recbench.settings.tables import TableSpec, table_specs
from pytest_recbench.settings.vocabulary import Settings


@dataclass
class Batch(utils.Batch):  # type: ignore[misc]
    """TorchRec's batch, with a second set of sparse features that have weights."""

    weighted_features: KeyedJaggedTensor | None = None

    def to(
        self,
        device: torch.device,
        non_blocking: bool = False,
        data_copy_stream: torch.cuda.Stream | None = None,
    ) -> "Batch":
        """Return the batch on `device`.

        `enable_inplace_copy_batch` passes a `data_copy_stream`. Only the copying is done on it, so
        the memory comes from the current stream's pool, which the rest of the step reuses.
        """
        if data_copy_stream is None:
            parts = {name: x.to(device, non_blocking=non_blocking) for name, x in self._parts()}
            return replace(self, **parts)
        parts = {name: _empty_like(part, device) for name, part in self._parts()}
        # Work that is still queued on the current stream may be using that memory.
        data_copy_stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(data_copy_stream):
            for name, part in self._parts():
                parts[name].copy_(part, non_blocking=non_blocking)
        return replace(self, **parts)

    def pin_memory(self) -> "Batch":
        return replace(self, **{name: part.pin_memory() for name, part in self._parts()})

    def record_stream(self, stream: torch.Stream) -> None:
        for _, part in self._parts():
            part.record_stream(stream)

    def _parts(self) -> list[tuple[str, KeyedJaggedTensor]]:
        return [(name, part) for name, part in vars(self).items() if part is not None]


def _empty_like(part: torch.Tensor | KeyedJaggedTensor, device: torch.device) -> Any:
    if isinstance(part, torch.Tensor):
        return torch.empty_like(part, device=device)
    return KeyedJaggedTensor.empty_like(part, device=device)


RING = 4
"""The number of batches that a built-in step cycles through."""
_SCATTER = 2_654_435_761
"""Knuth's multiplier for hashing: a prime near 2**32 divided by the golden ratio."""


def make_batches(settings: Settings, rank: int) -> list[Batch]:
    """Generate `RING` random batches on the host, seeded by the rank."""
    # NumPy's streams are the same on every processor, so the counters are too.
    generator = np.random.default_rng(rank)
    specs, size = table_specs(settings), settings.batch_size
    return [
        Batch(
            sparse_features=_features([s for s in specs if not s.weighted], settings, generator),
            weighted_features=_features([s for s in specs if s.weighted], settings, generator),
            dense_features=torch.from_numpy(
                generator.random((size, settings.dense_features), dtype=np.float32)
            ),
            labels=torch.from_numpy(generator.integers(2, size=size).astype(np.float32)),
        )
        for _ in range(RING)
    ]


def _features(
    specs: Sequence[TableSpec], settings: Settings, generator: np.random.Generator
) -> KeyedJaggedTensor | None:
    if not specs:
        return None
    size, keys = settings.batch_size, [feature for spec in specs for feature in spec.features]
    lengths, ids = [], []
    for spec in [table for table in specs for _ in table.features]:
        # With a variable batch, samples share bags: a feature has fewer of them than samples.
        bags = int(generator.integers(1, size + 1)) if settings.variable_batch else size
        ragged = settings.bag_lengths == "ragged"
        mean = spec.pooling_factor
        lengths.append(generator.poisson(mean, bags) if ragged else np.full(bags, mean))
        ids.append(_ids(spec.ids, int(lengths[-1].sum()), settings, generator))
    values = torch.from_numpy(np.concatenate(ids))
    options: dict[str, Any] = {}
    if specs[0].weighted:
        options["weights"] = torch.from_numpy(generator.random(len(values), dtype=np.float32))
    if settings.variable_batch:
        shared = [generator.permutation(size) % len(feature) for feature in lengths]
        options["stride_per_key_per_rank"] = [[len(feature)] for feature in lengths]
        options["inverse_indices"] = (keys, torch.from_numpy(np.stack(shared)))
    all_lengths = torch.from_numpy(np.concatenate(lengths).astype(np.int32))
    return KeyedJaggedTensor.from_lengths_sync(keys, values, all_lengths, **options)


def _ids(
    rows: int, count: int, settings: Settings, generator: np.random.Generator
) -> NDArray[np.int64]:
    if settings.distribution == "uniform":
        return generator.integers(rows, size=count)
    return scattered(zipf_ranks(rows, settings.zipf_exponent, generator.random(count)), rows)


def scattered(ranks: NDArray[np.int64], rows: int) -> NDArray[np.int64]:
    """Permute ids as hashing would, since otherwise every hot row is in the first shard."""
    # In a larger table, the multiplier must grow with it, and the products overflow int64.
    start, exact_type = (_SCATTER, np.int64) if rows < 2**31 else (rows * _SCATTER >> 32, object)
    stride = next(n for n in range(start, 0, -1) if math.gcd(n, rows) == 1) % rows
    return np.asarray(ranks.astype(exact_type) * stride % rows, dtype=np.int64)


_EXACT_RANKS = 2**16


def zipf_ranks(rows: int, exponent: float, uniform: NDArray[np.float64]) -> NDArray[np.int64]:
    """Map uniform draws to Zipf ranks: k, from 0, has the weight (k + 1) ** -exponent."""
    edges, shares = _zipf_curve(rows, exponent)
    return np.minimum(np.interp(uniform, shares, edges).astype(np.int64), rows - 1)


@lru_cache(maxsize=8)
def _zipf_curve(rows: int, exponent: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the Zipf CDF, as bin edges and cumulative probabilities.

    The first rows get a bin each. The rest share narrow bins, as a table may have a billion rows.
    """
    edges = np.arange(min(rows, _EXACT_RANKS) + 1, dtype=np.float64)
    if rows > _EXACT_RANKS:
        edges = np.union1d(edges, np.round(np.geomspace(_EXACT_RANKS, rows, 4096)))
    weights = np.diff(edges) * ((edges[:-1] + edges[1:] + 1) / 2) ** -exponent
    return edges, np.concatenate([[0.0], np.cumsum(weights) / weights.sum()])
