"""How much the timed metrics have changed, from launches that took their turns side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean

from pytest_recbench.gate.estimates import STEP_TIME_AND_RATES
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.stats import strays
from pytest_recbench.gate.stats.intervals import (
    Estimate,
    across_paired_launches,
    log_change,
    within_launch,
)
from pytest_recbench.gate.stats.stalls import StallFindings
from pytest_recbench.gate.stats.turns import LEAST_BUSY, Turn, typical
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.metrics import PHASE

_Blocks = list[tuple[Turn, Turn]]
"""Those of one pair of launches: each of ours, with the one that the control took beside it."""
_LAUNCH_SPREAD = 0.02
_LAUNCH_WEIGHT = 3
"""The most that keeps the intervals honest while launches really differ by up to 5%."""
_ALIKE_SPREAD = 0.015
_ALIKE_WEIGHT = 6
"""Where CPU times show the launches to be alike, most of a pair's error shows in its own blocks."""
_ALIKE_CPU_TIME = 0.03
"""The most by which the sides' CPU times may differ for that, as a root mean square over pairs."""


def from_pairs(
    ours: Sequence[LaunchData],
    theirs: Sequence[LaunchData],
    our_stalls: StallFindings,
    their_stalls: StallFindings,
) -> dict[str, Estimate]:
    """The change in each timed metric."""
    one_sided = strays.are_one_sided(our_stalls, their_stalls)
    by_launch: dict[str, list[Estimate]] = defaultdict(list)
    for our_launch, their_launch in zip(ours, theirs, strict=True):
        our_turns = our_launch.costs(our_stalls, with_strays=one_sided)
        their_turns = their_launch.costs(their_stalls, with_strays=one_sided)
        blocks = list(zip(our_turns, their_turns, strict=True))
        steady = _steady(our_launch, their_launch, our_stalls, their_stalls)
        for name, values in _log_ratios(list(compress(blocks, steady))).items():
            if len(values) > 1:
                by_launch[name].append(within_launch(values))
    estimates = {
        name: across_paired_launches(launches, _LAUNCH_SPREAD, _LAUNCH_WEIGHT)
        for name, launches in by_launch.items()
    }
    if "step_time" not in estimates:
        return estimates
    if _are_alike(_with_cpu_times(ours, theirs, our_stalls, their_stalls)):
        for name in ("step_time", "mean_step_time"):
            estimates[name] = across_paired_launches(by_launch[name], _ALIKE_SPREAD, _ALIKE_WEIGHT)
    estimates["mean_step_time"] = _with_stalls(
        estimates["mean_step_time"], our_stalls, their_stalls
    )
    return estimates | dict.fromkeys(STEP_TIME_AND_RATES, estimates["step_time"])


def _steady(
    ours: LaunchData, theirs: LaunchData, our_stalls: StallFindings, their_stalls: StallFindings
) -> list[bool]:
    """Which blocks count: those without a start-up step, if that leaves two."""
    steady = list(map(min, ours.steady(our_stalls), theirs.steady(their_stalls)))
    return steady if sum(steady) > 1 else [True] * len(steady)


def _log_ratios(
    blocks: Sequence[tuple[dict[str, float], dict[str, float]]],
) -> dict[str, list[float]]:
    log_ratios = defaultdict(list)
    for new, old in blocks:
        for name in new.keys() & old.keys():
            if name.startswith(PHASE) and not (new[name] or old[name]):
                continue
            metric = metric_of(name)
            now, before = max(new[name], metric.floor), max(old[name], metric.floor)
            if min(now, before) > 0:
                log_ratios[name].append(metric.sign * math.log(now / before))
    return log_ratios


def _with_stalls(mean: Estimate, ours: StallFindings, theirs: StallFindings) -> Estimate:
    for stalls in (ours, theirs):
        mean = mean.widened(stalls.standard_error / (1 + stalls.share))
    share = ours.stray_share
    if strays.are_one_sided(ours, theirs):
        return mean.widened(share / (1 + share) / math.sqrt(len(ours.strays)))
    if strays.lean_our_way(ours, theirs):
        # It is too early to tell, so the interval must leave room for them.
        return mean.widened(math.log1p(share) / 4)
    return mean


def added_cpu_time(
    ours: Sequence[LaunchData],
    theirs: Sequence[LaunchData],
    our_stalls: StallFindings,
    their_stalls: StallFindings,
) -> Estimate | None:
    """The change in step time that the work of the step's own thread accounts for.

    Most of a step's noise is in its waits, which this leaves out. It needs no unchanged part of the
    step to go by, so it also sees a slowdown of everything.
    """
    if not (pairs := _with_cpu_times(ours, theirs, our_stalls, their_stalls)):
        return None
    launches = [
        within_launch([log_change((_work(a) - _work(b)) / b.costs["step_time"]) for a, b in blocks])
        for blocks in pairs
    ]
    # Launches differ by a share of their work, but a step that mostly waits earns no more trust.
    spread = _LAUNCH_SPREAD * max(LEAST_BUSY, _busy(pairs))
    estimate = across_paired_launches(launches, spread, _LAUNCH_WEIGHT)
    return replace(estimate, part="the step's CPU time")


def _are_alike(pairs: Sequence[_Blocks]) -> bool:
    """Whether the two sides of each pair work equally fast, and so can differ only in waiting."""
    if not pairs or _busy(pairs) < LEAST_BUSY:
        return False
    changes = [typical([math.log(_work(a) / _work(b)) for a, b in blocks]) for blocks in pairs]
    return math.sqrt(fmean(change**2 for change in changes)) <= _ALIKE_CPU_TIME


def _with_cpu_times(
    ours: Sequence[LaunchData],
    theirs: Sequence[LaunchData],
    our_stalls: StallFindings,
    their_stalls: StallFindings,
) -> list[_Blocks]:
    """By pair of launches, if all have them. A host spins while it waits for its GPU."""
    usable = all(
        len(launch.turns) > 1
        and all(map(_work, launch.turns))
        and not launch.platform.device_type.accelerator
        for launch in (*ours, *theirs)
    )
    if not usable:
        return []
    return [
        list(compress(zip(a.turns, b.turns, strict=True), _steady(a, b, our_stalls, their_stalls)))
        for a, b in zip(ours, theirs, strict=True)
    ]


def _work(turn: Turn) -> float:
    """Per step. Cores differ in pace and ranks change cores, so only the ranks' mean is steady."""
    return fmean(rank.totals.get("thread_time", 0.0) for rank in turn.ranks) / turn.steps


def _busy(pairs: Sequence[_Blocks]) -> float:
    """The share of the control's step for which its thread works."""
    return typical([_work(old) / old.costs["step_time"] for blocks in pairs for _, old in blocks])
