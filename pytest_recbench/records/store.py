"""The baseline folder: one file of counters and one of timings for each platform."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import filelock

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import BASELINE_FORMAT, Baseline, BaselineFile, Entry
from pytest_recbench.records.files import (
    conflict_sides,
    parse_file,
    parse_json,
    parse_old_baselines,
    read_bytes,
    write_file,
)
from pytest_recbench.records.metrics import KINDS, Kind
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import Report
from pytest_recbench.redaction import MASK

LOCK_TIMEOUT = 60.0
Revision = Callable[[Entry | None], Entry | None]
"""A function from a benchmark's stored entry to its new one, or to None to leave it as it is."""


def key_platform(kind: Kind, platform: Platform) -> Platform:
    """Return the platform under which that kind of baseline is filed."""
    return platform.for_counters() if kind == "counters" else platform


def nearest(
    files: Iterable[BaselineFile], kind: Kind, platform: Platform, test_id: str
) -> Baseline | None:
    """Return the test's baseline for this platform, or else for the most similar one.

    The fallback lets a report name how the platforms differ. Simulated and measured platforms never
    match each other.
    """
    wanted = key_platform(kind, platform)
    found = [
        Baseline(file.benchmarks[test_id], file.platform)
        for file in files
        if file.kind == kind
        and test_id in file.benchmarks
        and bool(file.platform.simulated) == bool(platform.simulated)
    ]
    return min(
        found,
        key=lambda baseline: (
            baseline.platform.device != wanted.device,
            baseline.platform.world_size != wanted.world_size,
            len(baseline.platform.differences(wanted)),
        ),
        default=None,
    )


class BaselineStore:
    """A baseline folder. Reads take no lock, and changes are made file by file under one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[Path, tuple[bytes, BaselineFile | Report]] = {}
        """A cache of parsed files, since every change reads the whole folder again."""

    def path(self, kind: Kind, platform: Platform) -> Path:
        return self.folder / kind / f"{key_platform(kind, platform).slug}.json"

    def load(self) -> dict[Path, BaselineFile]:
        if self.folder.exists() and not self.folder.is_dir():
            raise RecbenchError(f"{self.folder} is a file; baselines are kept in a folder.")
        files = {path: self._read(path) for path in self._paths()}
        owners: dict[tuple[Kind, Platform], Path] = {}
        for path, file in files.items():
            if (other := owners.setdefault((file.kind, file.platform), path)) != path:
                raise RecbenchError(
                    f"{other} and {path} both hold the {file.kind} of {file.platform}. "
                    f"Keep one, and move the other out of {self.folder}."
                )
        return files

    def revise(self, kind: Kind, platform: Platform, revisions: Mapping[str, Revision]) -> None:
        """Apply each function in `revisions` to the entry of its test id, and store the results."""
        platform = key_platform(kind, platform)
        with self._locked():
            self._remove_credentials()
            path, file = self._file_for(kind, platform)
            revised = {id_: revise(file.benchmarks.get(id_)) for id_, revise in revisions.items()}
            entries = file.benchmarks | {id_: new for id_, new in revised.items() if new}
            if entries != file.benchmarks:
                file = file.model_copy(update={"benchmarks": dict(sorted(entries.items()))})
                write_file(path, file, compact=True)

    def _remove_credentials(self) -> None:
        """Rewrite any platform's file that holds credentials which were masked on reading."""
        for path, file in self.load().items():
            masked = {id_: (one.settings, one.workload) for id_, one in file.benchmarks.items()}
            if MASK in repr(masked) or any("args" in settings for settings, _ in masked.values()):
                stored = parse_json(path, self._parsed[path][0])["benchmarks"].items()
                if masked != {i: (e.get("settings", {}), e.get("workload", {})) for i, e in stored}:
                    write_file(path, file, compact=True)

    def _file_for(self, kind: Kind, platform: Platform) -> tuple[Path, BaselineFile]:
        """Return the platform's file and its path, even if renamed, or else a new empty file."""
        files, path = self.load(), self.path(kind, platform)
        for found, file in files.items():
            if (file.kind, file.platform) == (kind, platform):
                return found, file
        if path in files:
            differences = files[path].platform.differences(platform) or [f"it holds no {kind}"]
            raise RecbenchError(
                f"{path} belongs to another platform ({'; '.join(differences)}). "
                "Move it away, or use another baseline folder."
            )
        empty = BaselineFile(format=BASELINE_FORMAT, kind=kind, platform=platform, benchmarks={})
        return path, empty

    def remove(self, is_unwanted: Callable[[str, BaselineFile], bool]) -> list[tuple[Path, str]]:
        """Remove the unwanted baselines, and return the file and the test id of each."""
        removed: list[tuple[Path, str]] = []
        if not self.folder.is_dir():
            return removed
        with self._locked():
            for path, file in self.load().items():
                kept = {i: one for i, one in file.benchmarks.items() if not is_unwanted(i, file)}
                if len(kept) == len(file.benchmarks):
                    continue
                if kept:
                    write_file(path, file.model_copy(update={"benchmarks": kept}), compact=True)
                else:
                    path.unlink()
                removed += [(path, test_id) for test_id in file.benchmarks if test_id not in kept]
        return removed

    def rename(self, new_id: Callable[[str], str]) -> None:
        with self._locked():
            for path, file in self.load().items():
                entries = {
                    new_id(i): file.benchmarks[i] for i in sorted(file.benchmarks, key=new_id)
                }
                if entries != file.benchmarks:
                    write_file(path, file.model_copy(update={"benchmarks": entries}), compact=True)

    def resolve_conflicts(self) -> list[str]:
        """Merge both sides of each file with git's conflict markers. Return lines for the user."""
        remarks = []
        for path in self._paths():
            sides = [parse_old_baselines(path, raw) for raw in conflict_sides(read_bytes(path))]
            if not (sides and (ours := sides[0]) and (theirs := sides[1])):
                continue
            entries = dict(sorted((theirs.benchmarks | ours.benchmarks).items()))
            with self._locked():
                write_file(path, ours.model_copy(update={"benchmarks": entries}), compact=True)
            remarks.append(f"merged both sides of the conflict in {path}; `git add` it")
            remarks += [
                f"  both changed {test_id}, and the first side's was kept; update it"
                for test_id, entry in theirs.benchmarks.items()
                if entries[test_id] != entry
            ]
        return remarks

    def _paths(self) -> list[Path]:
        return [path for kind in KINDS for path in sorted((self.folder / kind).glob("*.json"))]

    def _read(self, path: Path) -> BaselineFile:
        raw = read_bytes(path)
        if path not in self._parsed or self._parsed[path][0] != raw:
            self._parsed[path] = raw, parse_file(path, parse_json(path, raw))
        file = self._parsed[path][1]
        if not isinstance(file, BaselineFile):
            raise RecbenchError(
                f"{path} is a report, not a baseline. Move it out of {self.folder}, and use "
                "`recbench accept` to make baselines from it."
            )
        return file

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.folder / ".lock", timeout=LOCK_TIMEOUT)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with lock:
                ignore = self.folder / ".gitignore"
                if not ignore.exists():
                    ignore.write_text(".lock\n.*.tmp\n")
                yield
        except filelock.Timeout:
            raise RecbenchError(
                f"another process has held {lock.lock_file} for {LOCK_TIMEOUT:.0f} s. "
                "Let it finish, or end it, and try again."
            ) from None
        except OSError as error:
            raise RecbenchError(f"cannot write to {self.folder}: {error.strerror}") from None
