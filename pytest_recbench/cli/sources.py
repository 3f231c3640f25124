"""What the commands read: reports, baseline files and folders, and benchmarks chosen by `-k`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.ids import file_of
from pytest_recbench.records.baselines import BASELINE_FORMAT, BaselineFile
from pytest_recbench.records.files import read_file
from pytest_recbench.records.metrics import KINDS, Kind
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import Report
from pytest_recbench.records.store import BaselineStore, key_platform


def read_source(path: Path) -> Report | list[BaselineFile]:
    if not path.is_dir():
        file = read_file(path)
        return file if isinstance(file, Report) else [file]
    if files := list(BaselineStore(path).load().values()):
        return files
    raise RecbenchError(f"{path} holds no baselines: they are in its counters/ and timings/")


def as_baseline_files(source: Report | list[BaselineFile]) -> list[BaselineFile]:
    if not isinstance(source, Report):
        return source
    files: dict[tuple[Kind, Platform], BaselineFile] = {}
    for result in source.benchmarks:
        for kind in KINDS:
            entry, platform = result.entry().of_kind(kind), key_platform(kind, result.platform)
            if entry.metrics:
                empty = BaselineFile(
                    format=BASELINE_FORMAT, kind=kind, platform=platform, benchmarks={}
                )
                files.setdefault((kind, platform), empty).benchmarks[result.id] = entry
    return list(files.values())


def project_baselines(test_ids: Iterable[str] = ()) -> Path:
    """Return the project's baseline folder, searching from the current folder upwards.

    Test ids are relative to pytest's root directory, so a folder that holds their files is
    preferred.
    """
    files, here, roots = set(map(file_of, test_ids)), Path.cwd(), []
    for root in (here, *here.parents):
        roots.append(Path(os.path.relpath(root)))
        if (root / ".git").exists():
            break
    with_tests = [root for root in roots if any((root / file).is_file() for file in files)]
    with_baselines = [r for r in roots if any((r / "baselines" / kind).is_dir() for kind in KINDS)]
    with_both = [root for root in with_tests if root in with_baselines]
    return [*with_both, *with_tests, *with_baselines, Path()][0] / "baselines"


def selector(keywords: str | None) -> Callable[[str], bool]:
    """Return a function that tells whether a test id matches the `-k` expression."""
    # pytest's own parser, so that the same expression selects the same benchmarks.
    from pytest_recbench._compat.pytest_internals import keyword_matcher

    if keywords is None:
        return lambda _: True
    if not keywords.strip():
        raise RecbenchError("-k is empty; is a CI variable unset?")
    try:
        return keyword_matcher(keywords)
    except Exception as error:  # its type differs between pytest's releases
        raise RecbenchError(f"-k {keywords!r}: {error}") from None
