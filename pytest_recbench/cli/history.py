"""`recbench history`: find where metrics changed over a series of stored runs."""

from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.cli.sources import selector
from pytest_recbench.errors import RecbenchError
from pytest_recbench.history.changes import FEWEST_RUNS, LEAST_CHANGE, describe, findings
from pytest_recbench.history.runs import read_history
from pytest_recbench.report.wording import printable
from pytest_recbench.settings.vocabulary import validate
from pytest_recbench.units import plural


def run(paths: Sequence[Path], keywords: str | None, metric: str | None, least: str | None) -> int:
    if metric is not None:
        validate("gate", metric, "--metric")
    smallest = LEAST_CHANGE
    if least is not None:
        smallest = validate("tolerance", least, "--tolerance")["step_time"]
    selects = selector(keywords)
    history = {
        key: points
        for key, points in read_history(paths).items()
        if selects(key.id) and (key.metric == metric if metric else points[-1].gated)
    }
    if not history:
        where = ", ".join(map(str, paths))
        raise RecbenchError(f"no such runs in {where}; add some with --recbench-history DIR")
    changed = outliers = 0
    for key, points in history.items():
        found = findings(key, points, smallest)
        outliers += len(found.outliers)
        if lines := list(describe(key, points, found)):
            changed += 1
            print(printable(f"{key.id}: {key.metric}, on {key.platform}"))
            print(printable("".join(f"  {line}\n" for line in lines)))
    runs = len({point.time for points in history.values() for point in points})
    summary = f"{changed} of {len(history)} series changed, in {plural(runs, 'run')}"
    print(f"{summary}; {plural(outliers, 'outlier')} set aside")
    timed = [points for key, points in history.items() if not key.exact]
    if short := sum(len(points) < 2 * FEWEST_RUNS for points in timed):
        print(f"{short} series cannot be judged yet: each needs {2 * FEWEST_RUNS} runs")
    return 0
