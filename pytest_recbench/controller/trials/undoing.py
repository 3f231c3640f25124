"""The search for the hunks that made a benchmark fail. It runs after the verdict."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

from pytest_recbench.controller.trials import stopping
from pytest_recbench.controller.trials.gauges import Clock, Copies, Counters
from pytest_recbench.controller.trials.interleaving import interleave
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.log import TrialLog
from pytest_recbench.controller.trials.reference import Changes
from pytest_recbench.controller.trials.trial import Trial
from pytest_recbench.diagnosis.culprits import Cause, Search
from pytest_recbench.diagnosis.hunks import Hunk
from pytest_recbench.diagnosis.suspects import Suspects
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.differences import version_changes
from pytest_recbench.records.results import Culprit, SearchEnd, SearchRecord
from pytest_recbench.records.store import key_platform
from pytest_recbench.redaction import redact
from pytest_recbench.units import rounded

_MOST_LINES = 20
_LONGEST_LINE = 200


def failing_metrics(comparison: Comparison) -> list[str]:
    """Return the metrics that a cause must account for: all exact, or all measured."""
    if not comparison.rules.policy.fails_verdict("regressed"):
        return []
    counted, measured = (stopping.regressed(comparison, exact=one) for one in (True, False))
    return (
        [one for one in counted if not comparison.is_left_to_the_clock(one)] or measured or counted
    )


def find_culprits(
    trial: Trial, log: TrialLog, changes: Changes, why_apart: str | None
) -> tuple[list[Culprit], SearchRecord]:
    options = trial.options
    assert options.copy_side is not None
    verdict = log.comparison()
    read = changes.paths_read(log.inputs) if log.inputs else set()
    leads = [
        line.model_copy(update={"file": os.path.relpath(options.root / line.file, changes.root)})
        for line in (symptom.line for symptom in log.symptoms(verdict))
        if line
    ]
    suspects = Suspects(changes.hunks(read), leads, set(map(str, read)))
    ids = [trial.test.id, options.reference.test_id or trial.test.id]
    copies = Copies(trial, partial(options.copy_side, changes, ids), ids)

    def measure(launches: Sequence[Launch]) -> None:
        blocks, limit = log.prepare_run(launches, verdict)
        interleave(launches, blocks, limit * len(launches))

    if verdict.known[(names := failing_metrics(verdict))[0]].exact:
        search = Search(suspects, Counters(copies, verdict, names))
    else:
        guide = None
        metrics, known = verdict.metrics, verdict.known
        if risen := [n for n in metrics if known[n].exact and metrics[n].verdict == "regressed"]:
            guide = Counters(copies, verdict, risen)
        search = Search(suspects, Clock(copies, verdict, names, measure, why_apart), guide)
    if (end := search.run()) == "does not run":
        log.note(f"the copy failed: {copies.error}")
    record = SearchRecord(
        end=end,
        since=changes.commit[:12],
        hunks=len(suspects.all),
        open_hunks=len(search.open),
        runs=copies.runs,
        seconds=rounded(copies.spent),
        other_differences=[] if search.causes else _other_differences(verdict),
    )
    return list(_culprits(search, suspects, end)), record


def _culprits(search: Search, suspects: Suspects, end: SearchEnd) -> Iterator[Culprit]:
    causes = sorted(search.causes, key=lambda cause: -cause.share)
    for number, cause in enumerate(causes):
        yield from (_culprit(hunk, number, cause) for hunk in suspects.ranked(cause.hunks))
    if not causes and end in ("out of budget", "unsure", "does not run"):
        candidates = suspects.ranked(search.open & suspects.likely)
        yield from (_culprit(hunk, 0, None) for hunk in candidates[:1])


def _culprit(hunk: Hunk, number: int, cause: Cause | None) -> Culprit:
    diff = [
        sign + redact(line.encode(errors="replace").decode().rstrip())[:_LONGEST_LINE]
        for sign, lines in (("-", hunk.removed), ("+", hunk.added))
        for line in lines[:_MOST_LINES]
    ]
    culprit = Culprit(path=hunk.path, line=hunk.line, confirmed=False, diff=diff, cause=number)
    if cause is None:
        return culprit
    effect = cause.effect
    return culprit.model_copy(
        update={
            "confirmed": True,
            "metric": cause.metric,
            "values": effect.judged or (effect.baseline, effect.value),
            "share": round(cause.share, 2),
        }
    )


def _other_differences(verdict: Comparison) -> list[str]:
    """List what is known to differ from the reference, besides the files."""
    found = list(verdict.workload_changes)
    for kind, baseline in verdict.baselines.items():
        if baseline:
            found += version_changes(baseline.entry, now := verdict.current, tuple(now.versions))
            found += baseline.platform.differences(key_platform(kind, verdict.platform))
    return list(dict.fromkeys(found))
