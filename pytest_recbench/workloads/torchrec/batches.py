"""The batches that a built-in step cycles through: synthetic, or from the user's click log.

A click log is in Criteo's format: each line has a label, 13 counts and 26 categories.
"""

import contextlib
import csv
import gzip
import hashlib
import io
import itertools
import math
import re
import zlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torchrec import KeyedJaggedTensor

from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.state import TestState
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.data import RING, Batch, make_batches
from pytest_recbench.workloads.torchrec.footprint import check_batches_fit

DENSE, CATEGORIES = 13, 26
_COLUMNS = 1 + DENSE + CATEGORIES
_LONGEST_LINE = 2**16
_HEADER_PATTERNS = {
    r"(?:label|click|clicked|target|y)()": 1,
    r"(?:i|int|integer|dense|num)(?:_feature)?[_ -]?(\d+)": DENSE,
    r"(?:c|cat|categorical|sparse)(?:_feature)?[_ -]?(\d+)": CATEGORIES,
}
"""Header patterns for the label, the counts and the categories, with how many columns each has."""


@dataclass(frozen=True)
class Sample:
    """One line of a click log. A missing category is None."""

    label: float
    dense: list[float]
    categories: list[int | None]


def read_samples(path: Path, wanted: range, total: int) -> tuple[list[Sample], str]:
    """Read the first `total` samples. Return those in `wanted`, and a digest of all `total`."""
    samples, digest, count = [], hashlib.sha256(), 0
    try:
        with contextlib.closing(_rows(path)) as rows:
            for count, (line, cells) in enumerate(itertools.islice(rows, total), start=1):
                digest.update("\t".join([*cells, "\n"]).encode())
                if count - 1 in wanted:
                    samples.append(_sample(cells, f"{path}, line {line}"))
    except (OSError, EOFError, zlib.error, UnicodeError, csv.Error) as error:
        raise RecbenchError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if count < total:
        raise RecbenchError(
            f"{path} has {count:,} samples, and the ranks' batches need {total:,}. "
            "Lower batch_size, or give a longer file."
        )
    return samples, digest.hexdigest()[:12]


def _rows(path: Path) -> Generator[tuple[int, list[str]]]:
    """Yield each data line's number and cells. The file may be gzipped, and UTF-8 or UTF-16."""
    with path.open("rb") as file:
        raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        wide = raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
        text = io.TextIOWrapper(raw, encoding="utf-16" if wide else "utf-8-sig", newline="")
        lines = iter(lambda: text.readline(_LONGEST_LINE), "")
        layout = None
        for number, line in enumerate(lines, start=1):
            if not line.strip():
                continue
            if layout is None:
                layout = _Layout(line, f"{path}, line {number}")
                if layout.has_header:
                    continue
            yield number, layout.cells(line, f"{path}, line {number}")


class _Layout:
    """How a file's lines divide into Criteo's columns, as its first line shows."""

    def __init__(self, first: str, where: str) -> None:
        self._delimiter = max("\t;,", key=first.count)
        names = self._split(first)
        # A line of data has counts, and a header has no number at all.
        self.has_header = any(names) and not any(re.fullmatch(r"-?[\d.]+", n) for n in names)
        self._width, self._columns = _COLUMNS, list(range(_COLUMNS))
        if self.has_header:
            self._width = len(names) - (not names[-1])
            self._columns = _named_columns(names[: self._width], where)

    def _split(self, line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=self._delimiter))]

    def cells(self, line: str, where: str) -> list[str]:
        cells = self._split(line)
        if cells[self._width :] == [""]:
            cells.pop()  # The line ends in a separator.
        if len(cells) != self._width:
            what = f"a label, {DENSE} counts and {CATEGORIES} categories"
            raise RecbenchError(
                f"{where}: expected {self._width} cells "
                f"({'as in the header' if self._width != _COLUMNS else what}) between tabs, "
                f"commas or semicolons, and found {len(cells)}"
            )
        return [cells[column] for column in self._columns]


def _named_columns(header: list[str], where: str) -> list[int]:
    """Return the positions of the label, counts and categories, numbered from either 0 or 1."""
    columns = []
    for pattern, count in _HEADER_PATTERNS.items():
        matches = [(re.fullmatch(pattern, name, re.I), at) for at, name in enumerate(header)]
        found = sorted((int(match[1] or 0), at) for match, at in matches if match)
        if len(found) != count and len(header) == _COLUMNS:
            return list(range(_COLUMNS))  # Unknown names: assume Criteo's order.
        if len(found) != count:
            raise RecbenchError(
                f"{where}: the header has {len(header)} columns, and does not say which are "
                f"Criteo's {_COLUMNS}. Name those label, I1 to I{DENSE} and C1 to C{CATEGORIES}"
            )
        columns += [at for _, at in found]
    return columns


def _sample(cells: list[str], where: str) -> Sample:
    label = _number(cells[0], where) if cells[0] else None
    if label not in (0, 1):
        raise RecbenchError(f"{where}: the label must be 0 or 1, not {cells[0]!r}")
    counts = [_number(cell or "0", where) for cell in cells[1 : 1 + DENSE]]
    dense = [math.log1p(max(0.0, count)) for count in counts]
    return Sample(label, dense, [_category(cell) for cell in cells[1 + DENSE :]])


def _number(cell: str, where: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(cell)):
            return number
    raise RecbenchError(f"{where}: expected a number, not {cell!r}")


def _category(cell: str) -> int | None:
    try:
        return abs(int(cell, 16)) if cell else None
    except ValueError:
        return zlib.crc32(cell.encode())


def read_batches(settings: Settings, rank: int, world_size: int) -> tuple[list[Batch], str]:
    """Return this rank's batches from the click log, and a digest of all ranks' samples.

    Each rank takes the next run of consecutive lines.
    """
    assert settings.data is not None
    specs, size = table_specs(settings), settings.batch_size
    rows = {feature: spec.ids for spec in specs for feature in spec.features}
    if conflict := _conflict(settings, len(rows)):
        raise RecbenchError(f"data={settings.data.name}: a Criteo file {conflict}")
    share = RING * size
    own = range(rank * share, (rank + 1) * share)
    samples, digest = read_samples(settings.data, own, world_size * share)
    return [_batch(samples[start : start + size], rows) for start in range(0, share, size)], digest


def _conflict(settings: Settings, sparse_features: int) -> str | None:
    """Return why a Criteo file does not suit the settings, or None if it does."""
    if sparse_features > CATEGORIES:
        return f"has {CATEGORIES} sparse features, not {sparse_features}"
    if settings.dense_features != DENSE:
        return f"has {DENSE} dense features"
    if any(spec.weighted for spec in table_specs(settings)):
        return "has no weighted features"
    if (
        settings.distribution != "uniform"
        or settings.bag_lengths != "fixed"
        or settings.variable_batch
    ):
        return "brings its own ids and bags; drop distribution, bag_lengths and variable_batch"
    return None


def _batch(samples: Sequence[Sample], rows: dict[str, int]) -> Batch:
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


def batches_for_test(state: TestState) -> list[Batch]:
    """Return the batches that this rank's step cycles through, in the host's memory."""
    settings, world = state.usage.view, state.world
    check_batches_fit(settings, world)
    if settings.data:
        ring, state.usage.digests["data"] = read_batches(settings, world.rank, world.size)
    else:
        ring = make_batches(settings, world.rank)
    state.ring = len(ring)
    return ring
