"""`recbench compare`: compare two reports or sets of baselines, without running anything."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_recbench.cli.show import print_report
from pytest_recbench.cli.sources import as_baseline_files, read_source
from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.allowances import OPTION, Allowance, parse_allowance
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.policy import Policy, Rules
from pytest_recbench.gate.results import (
    Ending,
    RunFacts,
    TrialResult,
    build_report,
    build_result,
    own_errors,
)
from pytest_recbench.records.baselines import BaselineFile, Entry
from pytest_recbench.records.metrics import KINDS
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BASELINES, Observations, Report
from pytest_recbench.records.store import nearest
from pytest_recbench.settings.vocabulary import validate

_COMPARISON_SPECIFIC = {"notes", "diagnosis", "culprits", "search", "not_timed", "timed_against"}
"""The observations that belong to a report's own comparison, and do not apply to a new one."""
Source = Report | list[BaselineFile]


def run(before: Path, after: Path, tolerance: str | None, allowed: Sequence[str]) -> int:
    override = {} if tolerance is None else validate("tolerance", tolerance, "--tolerance")
    old, new = read_source(before), read_source(after)
    baselines, allowances = as_baseline_files(old), _allowances(new, allowed)
    policy, compared_with = Policy(), BASELINES
    if isinstance(new, Report):
        policy = Policy(mode="counters" if new.counters_only else "all", strict=new.strict)
        compared_with = new.compared_with
    results = []
    for test_id, platform, entry, rules, seen, ending in _benchmarks(new):
        # A baseline file holds counters or timings, so do not report the other kind as missing.
        kinds = [k for k in KINDS if isinstance(new, Report) or entry.of_kind(k).metrics]
        found = {kind: nearest(baselines, kind, platform, test_id) for kind in kinds}
        rules = replace(
            rules,
            tolerance={**rules.tolerance, **override},
            policy=policy,
            allowances=[one for one in allowances if one.matches(test_id)],
        )
        comparison = Comparison(entry, platform, found, rules)
        results.append(build_result(TrialResult(test_id, comparison, seen, compared_with), ending))
    facts = RunFacts(allowances=allowances)
    if isinstance(new, Report):
        facts = _with_missing_benchmarks(facts, baselines, new, after)
    else:
        absent = {id_ for file in baselines for id_ in file.benchmarks} - {r.id for r in results}
        facts = replace(facts, notes=[f"not in {after}: {test_id}" for test_id in sorted(absent)])
    if isinstance(old, Report) and not old.finished:
        facts = replace(facts, errors=[*facts.errors, f"the run of {before} did not finish"])
    report = build_report(results, policy, facts)
    print_report(report)
    if not (report.failed or any(result.was_checked for result in results)):
        raise RecbenchError(f"nothing in {after} could be compared with {before}")
    return int(report.failed)


def _allowances(source: Source, given: Sequence[str]) -> list[Allowance]:
    """Return the allowances from the command line, and those that a report's run had."""
    remembered = source.allowances if isinstance(source, Report) else []
    return [
        *(parse_allowance(text, OPTION) for text in given),
        *(parse_allowance(one.text, one.source) for one in remembered),
    ]


def _with_missing_benchmarks(
    facts: RunFacts, baselines: Sequence[BaselineFile], report: Report, path: Path
) -> RunFacts:
    """Add to `facts` the report's failures, and the baselines' benchmarks that it lacks.

    If the run finished, a benchmark that its report never mentions is assumed to be deselected.
    """
    devices = {(one.platform.device, one.platform.simulated) for one in report.benchmarks}
    ids = [
        test_id
        for file in baselines
        if not devices or (file.platform.device, file.platform.simulated) in devices
        for test_id in file.benchmarks
    ]
    heard_of = {*report.no_result, *report.missing, *(one.id for one in report.benchmarks)}
    expected = {id_: f"{path} lacks it" for id_ in ids if id_ in heard_of or not report.finished}
    expected |= {id_: one.reason for id_, one in report.missing.items() if id_ in expected}
    left_out = sorted(set(ids) - expected.keys() - set(report.failed_otherwise))
    return replace(
        facts,
        expected=expected,
        failed=report.failed_otherwise,
        no_result=report.no_result,
        errors=own_errors(report) + [f"the run of {path} did not finish"] * (not report.finished),
        notes=[f"not in {path}: {test_id}" for test_id in left_out],
    )


def _benchmarks(
    source: Source,
) -> Iterator[tuple[str, Platform, Entry, Rules, Observations, Ending | None]]:
    """Yield each benchmark with its rules: a report's own, or the defaults for baselines."""
    if isinstance(source, Report):
        for result in source.benchmarks:
            calibrated = bool(result.simulation and result.simulation.calibrated)
            limits = {name: limit.value for name, limit in result.limits.items()}
            rules = Rules(
                result.tolerance, result.gate, trusts_predicted_time=calibrated, limits=limits
            )
            # Its notes and diagnosis describe another comparison.
            seen = Observations(
                **result.model_dump(include=Observations.model_fields.keys() - _COMPARISON_SPECIFIC)
            )
            crashed = result.error or not result.complete
            ending = Ending("failed", result.error, result.complete) if crashed else None
            yield result.id, result.platform, result.entry(), rules, seen, ending
        return
    for file in source:
        for test_id, entry in file.benchmarks.items():
            yield test_id, file.platform, entry, Rules(), Observations(), None
