"""Timing a test's variants against each other."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from pytest_recbench.controller.trials.interleaving import (
    LONG_BLOCKS,
    RUN_BLOCKS,
    RUNS_PER_BUDGET,
    Participant,
    RunLauncher,
    interleave,
)
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.rankings import Order, VariantTimes
from pytest_recbench.gate.stats.intervals import CHECKS
from pytest_recbench.gate.timing import Pair, interleaved
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.results import BenchmarkResult


@dataclass(frozen=True)
class Variant(Participant):
    """A test that has finished its own trial, and a side on which to launch it again."""

    result: BenchmarkResult
    sample: LaunchData


def time_variants(
    variants: Sequence[Variant],
    budget: float,
    progress: Callable[[str], None],
    why_sequential: str | None,
) -> VariantTimes:
    """Interleave the variants until their order is settled, or each has spent the `budget`."""
    has_stalls = any(variant.sample.has_stalls for variant in variants)

    def measure(launches: Sequence[Launch]) -> None:
        for launch in launches:
            launch.data.has_stalls = has_stalls
        limit = budget / RUNS_PER_BUDGET * len(launches)
        interleave(launches, LONG_BLOCKS if has_stalls else RUN_BLOCKS, limit, alike=False)

    runs: list[list[LaunchData]] = []
    run_launcher, started, runs_together = RunLauncher(why_sequential), time.monotonic(), 0
    while True:
        progress(f"run {len(runs) + 1}")
        with contextlib.ExitStack() as stack:
            for variant in variants:
                stack.callback(variant.side.rest)
            runs.append([one.data for one in run_launcher.run(variants, measure)])
        runs_together += not run_launcher.why_sequential
        if len(runs) < CHECKS[0]:
            continue
        times = _times(variants, runs, runs_together)
        if run_launcher.why_sequential:
            note = f"the variants were timed one at a time: {run_launcher.why_sequential}"
            times = replace(times, notes=[note])
        with_another = (time.monotonic() - started) * (1 + 1 / len(runs))
        if len(runs) == CHECKS[-1] or with_another > budget * len(variants):
            return times
        if len(runs) in CHECKS and Order([one.result for one in variants], times).is_settled:
            return times


def _times(
    variants: Sequence[Variant], runs: Sequence[Sequence[LaunchData]], runs_together: int
) -> VariantTimes:
    """Estimate each variant's step time, and the margin of the difference of each pair."""
    metric, ids = METRICS["mean_step_time"], [variant.test.id for variant in variants]
    usual = fmean(math.log(launch.figures()[metric.name]) for run in runs for launch in run)
    # Use each variant's mean log ratio to all variants, so that pairwise ratios are consistent.
    levels, margins = dict.fromkeys(ids, usual), {}
    for one, other in itertools.combinations(range(len(ids)), 2):
        pairs = [Pair(run[one], run[other], n < runs_together) for n, run in enumerate(runs)]
        difference = interleaved(metric, pairs)
        assert difference is not None
        margins[frozenset({ids[one], ids[other]})] = difference.high - difference.center
        levels[ids[one]] += difference.center / len(ids)
        levels[ids[other]] -= difference.center / len(ids)
    return VariantTimes({id_: math.exp(level) for id_, level in levels.items()}, margins, len(runs))
