"""`recbench accept`: store the results in a JSON report as baselines."""

import gc
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.cli.sources import project_baselines, selector
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.updates import accept
from pytest_recbench.records.files import read_file
from pytest_recbench.records.results import Report
from pytest_recbench.records.store import BaselineStore
from pytest_recbench.report.wording import printable


def run(path: Path, keywords: str | None, tests: Sequence[str], folder: Path | None) -> int:
    # A large report becomes millions of objects, which the collector would scan again and again.
    gc.disable()
    try:
        return _accept(path, keywords, tests, folder)
    finally:
        gc.enable()


def _accept(path: Path, keywords: str | None, tests: Sequence[str], folder: Path | None) -> int:
    report = read_file(path)
    if not isinstance(report, Report):
        raise RecbenchError(f"{path} is a baseline file; give a report written by --recbench-json")
    selects = selector(keywords)
    ids = [result.id for result in report.benchmarks]
    if unknown := set(tests) - set(ids):
        raise RecbenchError(f"{path} holds no benchmark with the id {min(unknown)!r}")
    results = [r for r in report.benchmarks if selects(r.id) and (not tests or r.id in tests)]
    if not results:
        matching = f" matching {keywords!r}" if keywords else ""
        raise RecbenchError(f"{path} holds no benchmark{matching}")
    store = BaselineStore(folder or project_baselines(ids))
    store.load()  # a damaged file stops this before anything is written
    accepted = accept(store, [result for result in results if result.complete])
    for result in results:
        if not result.complete:
            outcome = "left out, since its test ended in an error"
        elif result.overflow:
            outcome = "left out, since it does not fit in memory"
        elif accepted[result.id].written:
            outcome = "; ".join(["written", *accepted[result.id].losses])
        else:
            outcome = "kept, since nothing changed"
        print(printable(f"{result.id}: {outcome}"))
    print(printable(f"baselines: {store.folder.resolve()}"))
    return int(not all(result.complete for result in results))
