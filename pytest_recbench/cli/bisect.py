"""`recbench bisect`: find the commit that made a benchmark regress."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_recbench import git
from pytest_recbench.child_pytest import run_pytest, scratch_folder
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.files import read_file
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.results import BenchmarkResult, MetricResult, Report
from pytest_recbench.report import failure
from pytest_recbench.report.wording import movement, printable
from pytest_recbench.settings.vocabulary import validate

_HUNK_LINES = 20
_NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}


class _PairedRuns:
    """Compares two commits with pytest. Both are exported, so the checkout is only collected."""

    def __init__(self, arguments: Sequence[str], metric: str, scratch: Path) -> None:
        self.metric = metric
        self.output = ""
        self._arguments = list(arguments)
        self._scratch = scratch

    def narrow(self, result: BenchmarkResult, tolerance: float) -> None:
        """Restrict later runs to this benchmark, with this tolerance for the metric."""
        self._arguments += [
            f"--recbench-only={result.id}",
            f"--recbench-set=tolerance={{{json.dumps(self.metric)}: {100 * tolerance:.6f}%}}",
        ]

    def run(self, old: str, new: str, search: str = "off") -> list[BenchmarkResult]:
        report = self._scratch / "report.json"
        report.unlink(missing_ok=True)
        command = [sys.executable, "-m", "pytest", *self._arguments]
        command += [f"--recbench-against={old}", f"--recbench-revision={new}"]
        command += [f"--recbench-culprits={search}"]
        command += [f"--recbench-json={report}", f"--recbench-set=gate={self.metric}"]
        if self.metric in METRICS and METRICS[self.metric].exact:
            command.append("--recbench-gate=counters")
        command += [f"--override-ini=cache_dir={self._scratch / 'cache'}"]
        status, self.output = run_pytest(command, self._scratch / "output", _NO_BYTECODE)
        if status not in (0, 1) or not report.exists():
            raise RecbenchError(f"pytest ended with status {status}:\n{self.output}")
        results = read_file(report)
        assert isinstance(results, Report)
        return [
            result
            for result in results.benchmarks
            if (metric := result.metrics.get(self.metric))
            and (metric.baseline is not None or result.not_timed)
        ]

    def cost(self, result: BenchmarkResult) -> float:
        """Return how much worse the metric is than at the older commit, as a fraction."""
        metric = result.metrics[self.metric]
        if metric.change is None:
            return math.inf if metric.verdict == "regressed" else 0.0
        return metric_of(self.metric, metric).worsening(metric.change)


def run(good: str, bad: str, metric: str, arguments: Sequence[str]) -> int:
    validate("gate", metric, "--metric")
    root = git.repository_root(Path.cwd())
    commits = git.commits_between(root, good, bad)
    with scratch_folder() as scratch:
        return _search(commits, _PairedRuns(arguments, metric, scratch))


def _search(commits: list[tuple[str, str]], pairs: _PairedRuns) -> int:
    def name(index: int) -> str:
        return f"{commits[index][0][:12]} {commits[index][1]}"

    def reading(result: BenchmarkResult) -> MetricResult:
        return result.metrics[pairs.metric]

    good, last = commits[0][0], len(commits) - 1
    _say(f"pairing the two ends of {last} commits")
    if not (results := pairs.run(good, commits[last][0])):
        raise RecbenchError(
            f"no benchmark has {pairs.metric} at both commits. If the benchmark is newer than the "
            f"good commit, add --recbench-tests=current\n\n{pairs.output}"
        )
    worst = max(results, key=lambda r: (reading(r).verdict == "regressed", pairs.cost(r)))
    _say(f"{worst.id}: {movement(pairs.metric, reading(worst))}")
    if reading(worst).verdict != "regressed":
        _say(f"Nothing to look for: {worst.not_timed or f'that is {reading(worst).verdict}'}.")
        return 1
    exact = metric_of(pairs.metric, reading(worst)).exact
    whole = min(1.0, pairs.cost(worst)) if exact else pairs.cost(worst)
    # With this tolerance, a good commit is `unchanged` once its interval rules out two thirds of
    # the whole slowdown.
    pairs.narrow(worst, whole / 3)

    def is_bad(index: int) -> bool | None:
        found = pairs.run(good, commits[index][0])
        if not found:
            _say(f"skip  {name(index)}: it fails, lacks the test, or runs another workload")
            return None
        slower = pairs.cost(found[0]) > whole / 2
        _say(f"{'bad ' if slower else 'good'}  {name(index)}: {pairs.cost(found[0]):+.1%}")
        return slower

    low, high = first_bad(len(commits), is_bad)
    # Confirm with a fresh run, since one wrong answer would have led to the wrong commit.
    _say(f"confirming {name(high)}, and undoing its hunks")
    final = pairs.run(commits[low][0], commits[high][0], search="unbounded")
    if not final or reading(final[0]).verdict != "regressed":
        seen = movement(pairs.metric, reading(final[0])) if final else "no result"
        _say(f"\nThe search ended at {name(high)}, which a fresh pair did not confirm: {seen}.")
        _say("The slowdown may be spread over several commits. Or raise --recbench-budget.")
        return 1
    if high - low > 1:
        _say("\nOne of these is the first bad commit; those before the last could not be run:")
        _say("\n".join(f"  {name(index)}" for index in range(low + 1, high + 1)))
    else:
        _say(f"\nThe first bad commit is {name(high)}")
    lines = [movement(pairs.metric, reading(final[0])), *failure.described(final[0], _HUNK_LINES)]
    _say("\n".join(f"  {line}" for line in [*lines, *final[0].diagnosis]))
    return int(high - low > 1)


def _say(text: str) -> None:
    print(printable(text), flush=True)


def first_bad(count: int, is_bad: Callable[[int], bool | None]) -> tuple[int, int]:
    """Bisect `count` commits, and return the indices of the last good and the first bad one.

    The first commit must be good and the last bad. `is_bad` returns None to skip a commit.
    """
    low, high, skipped = 0, count - 1, set[int]()
    while candidates := [index for index in range(low + 1, high) if index not in skipped]:
        middle = min(candidates, key=lambda index: abs(2 * index - low - high))
        match is_bad(middle):
            case None:
                skipped.add(middle)
            case True:
                high = middle
            case False:
                low = middle
    return low, high
