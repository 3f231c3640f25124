"""What `--recbench-update` and `--recbench-prune` do to the baseline folder, and say of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_recbench.controller.expectations import Expected
from pytest_recbench.controller.pacing import Pacing
from pytest_recbench.gate.updates import Accepted, accept
from pytest_recbench.records.results import BenchmarkResult
from pytest_recbench.records.store import BaselineStore
from pytest_recbench.units import plural


class BaselineChanges:
    """Takes results as their tests end, so that an interrupted update keeps what it finished."""

    def __init__(self, folder: Path) -> None:
        self._store = BaselineStore(folder)
        self._pacing = Pacing()
        self._waiting: list[BenchmarkResult] = []
        self._accepted: dict[str, Accepted] = {}
        self._pruned: dict[str, list[Path]] = defaultdict(list)

    def add(self, result: BenchmarkResult) -> None:
        if result.complete:
            self._waiting.append(result)
        if self._pacing.is_due:
            self.flush()

    def flush(self) -> None:
        with self._pacing.writing():
            self._accepted |= accept(self._store, self._waiting)
        self._waiting = []

    def prune(self, unwanted: Sequence[Expected]) -> None:
        keys = {(one.id, one.kind, one.platform) for one in unwanted}
        for path, test_id in self._store.remove(lambda id_, f: (id_, f.kind, f.platform) in keys):
            self._pruned[test_id].append(path.relative_to(self._store.folder))

    def update_remarks(self, results: int, folder: str) -> Iterator[str]:
        written = sum(one.written for one in self._accepted.values())
        kept = results - written
        yield f"wrote {plural(written, 'baseline')} to {folder}, and left {kept} as they were"
        for test_id, one in self._accepted.items():
            yield from (f"  {test_id}: {loss}" for loss in one.losses)

    def prune_remarks(self) -> Iterator[str]:
        yield f"pruned {plural(len(self._pruned), 'orphan')}{':' * bool(self._pruned)}"
        for test_id, files in sorted(self._pruned.items()):
            yield f"  {test_id}, from {' and '.join(map(str, files))}"
