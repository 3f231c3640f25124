"""How much a measured metric has changed, from stored launches or from paired turns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from pytest_recbench.gate import levelling
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.segments import local_change
from pytest_recbench.gate.sharpening import FromSegments
from pytest_recbench.gate.stats import strays
from pytest_recbench.gate.stats.intervals import (
    Estimate,
    across_paired_launches,
    between_launches,
    within_launch,
)
from pytest_recbench.gate.stats.stalls import StallFindings
from pytest_recbench.records.baselines import Entry, Reading, metric_of
from pytest_recbench.records.device_types import DeviceType
from pytest_recbench.records.metrics import METRICS, PHASE, Metric

STEP_TIME_AND_RATES = ["step_time", *(name for name, one in METRICS.items() if one.rate_of)]
"""Throughput and bandwidths follow from the step time, so their costs change alike."""
LEVELLED = [*STEP_TIME_AND_RATES, "mean_step_time"]
_PAIRED_LAUNCH_SPREAD = 0.02
_PAIRED_LAUNCH_WEIGHT = 3
"""The most that keeps the intervals honest while launches really differ by up to 5%."""
_LEVELLED_LAUNCH_SPREAD = 0.015
_LEVELLED_LAUNCH_WEIGHT = 6
"""Most of a levelled pair's error is within the pair, where its own blocks show it."""
_CORRECTION_ERROR = 0.25
"""The reference is not the step, so a correction is itself uncertain, by this share of its size."""
_LIGHT_LOAD = 0.1
"""Background work that uses less than this share of a core hardly slows anything else."""


def from_launches(
    metric: Metric, current: Reading, baseline: Reading, device: DeviceType
) -> Estimate:
    """The change in cost, corrected for the machine's drift where both sides allow it."""
    noise = metric.noise_on(device)
    if shift := memory_left_out(current, baseline):
        launches = [max(1.0, value - shift) for value in current.launches]
        current = current.model_copy(update={"launches": launches})
    estimate = between_launches(_costs(metric, current), _costs(metric, baseline), noise)
    if max(current.launches or [current.value]) <= metric.floor >= baseline.value:
        return replace(estimate, center=0.0, standard_error=0.0)
    if current.drift and baseline.drift and current.drift.workload == baseline.drift.workload:
        share, raw = baseline.drift.share, estimate
        ours, theirs = _costs(metric, current, share), _costs(metric, baseline, share)
        corrected = between_launches(ours, theirs, noise)
        estimate = _widened(
            replace(corrected, raw=raw), _CORRECTION_ERROR * (raw.center - corrected.center)
        )
    for stalls in filter(None, (current.stalls, baseline.stalls)):
        estimate = _widened(estimate, stalls.standard_error / (1 + stalls.share))
    return estimate


def from_stored_segments(name: str, current: Entry, baseline: Entry) -> FromSegments | None:
    """Only for the same libraries, since an upgrade can change every segment alike."""
    if name not in LEVELLED or current.versions != baseline.versions:
        return None
    new, old = (entry.metrics.get("step_time") for entry in (current, baseline))
    if not (new and old and new.work and old.work):
        return None
    if (found := levelling.against_stored(new.work, old.work)) is None:
        return None
    levelled, local = found
    return FromSegments(local, levelled, acquits_below=2)


def child_load_differs(current: Entry, baseline: Entry) -> bool:
    """Whether one side's child processes keep the machine far busier than the other's.

    They then slow that side's reference too, and a correction for drift would cancel their cost.
    The first release did not record them, so its baselines keep the correction.
    """
    if baseline.from_first_release:
        return False
    return load_differs(_child_load(current), _child_load(baseline))


def load_differs(one: float, other: float) -> bool:
    """Whether one of two background loads, given as shares of a core, is far above the other."""
    smaller, larger = sorted([one, other])
    return larger > 1.5 * smaller + _LIGHT_LOAD


def _child_load(entry: Entry) -> float:
    """It is a share of a core, and so stays the same when the whole machine slows."""
    children, step = entry.metrics.get("child_cpu_time"), entry.metrics.get("step_time")
    return children.value / step.value if children and step else 0.0


def memory_left_out(current: Reading, baseline: Reading) -> float:
    """The growth in a rank's memory that is not this benchmark's, or that it is not held to."""
    if current.in_graph and baseline.in_graph is None:
        return current.in_graph  # The first release left a graph's temporaries out.
    if current.shared is not None and baseline.shared is not None:
        return current.shared - baseline.shared
    # The first release saw no child process, and could not tell whose imports took memory.
    imports = current.idle - baseline.idle if current.idle and baseline.idle else 0.0
    return imports + current.children - baseline.children


def _costs(metric: Metric, reading: Reading, drift_share: float = 0.0) -> list[float]:
    values = reading.launches or [max(reading.value, 1e-12)]
    references = reading.drift.seconds if reading.drift else [1.0] * len(values)
    return [
        metric.sign * math.log(max(value, metric.floor)) - drift_share * math.log(reference)
        for value, reference in zip(values, references, strict=True)
    ]


def _widened(estimate: Estimate, further_error: float) -> Estimate:
    return replace(estimate, standard_error=math.hypot(estimate.standard_error, further_error))


def from_pairs(
    ours: Sequence[LaunchData],
    theirs: Sequence[LaunchData],
    our_stalls: StallFindings,
    their_stalls: StallFindings,
) -> dict[str, Estimate]:
    """The change in each timed metric, where the launches' turns were taken side by side."""
    one_sided = strays.are_one_sided(our_stalls, their_stalls)
    by_launch: dict[str, list[Estimate]] = defaultdict(list)
    for our_launch, their_launch in zip(ours, theirs, strict=True):
        log_ratios = defaultdict(list)
        our_turns = our_launch.costs(our_stalls, with_strays=one_sided)
        their_turns = their_launch.costs(their_stalls, with_strays=one_sided)
        pairs = list(zip(our_turns, their_turns, strict=True))
        both = map(min, our_launch.steady(our_stalls), their_launch.steady(their_stalls))
        steady = list(compress(pairs, both))
        for new, old in steady if len(steady) > 1 else pairs:
            for name in new.keys() & old.keys():
                floor = metric_of(name).floor
                if name.startswith(PHASE) and not (new[name] or old[name]):
                    continue
                if min(max(new[name], floor), max(old[name], floor)) > 0:
                    ratio = max(new[name], floor) / max(old[name], floor)
                    log_ratios[name].append(metric_of(name).sign * math.log(ratio))
        for name, values in log_ratios.items():
            if len(values) > 1:
                by_launch[name].append(within_launch(values))
    estimates = {
        name: across_paired_launches(launches, _PAIRED_LAUNCH_SPREAD, _PAIRED_LAUNCH_WEIGHT)
        for name, launches in by_launch.items()
    }
    if "step_time" in estimates:
        estimates |= dict.fromkeys(STEP_TIME_AND_RATES, estimates["step_time"])
        mean = estimates["mean_step_time"]
        for stalls in (our_stalls, their_stalls):
            mean = _widened(mean, stalls.standard_error / (1 + stalls.share))
        share = our_stalls.stray_share
        if one_sided:
            mean = _widened(mean, share / (1 + share) / math.sqrt(len(our_stalls.strays)))
        elif strays.lean_our_way(our_stalls, their_stalls):
            # It is too early to tell, so the interval must leave room for them.
            mean = _widened(mean, math.log1p(share) / 4)
        estimates["mean_step_time"] = mean
    return estimates


def levelled_pair(ours: LaunchData, theirs: LaunchData) -> levelling.Levelled | None:
    if not (ours.work and theirs.work):
        return None
    new, old = (levelling.summarize([one.work], [one.turns]) for one in (ours, theirs))
    return levelling.of_pair(new, old, ours.turns, theirs.turns) if new and old else None


def from_paired_segments(
    ours: Sequence[LaunchData], theirs: Sequence[LaunchData], *, may_acquit: bool
) -> FromSegments:
    local = local_change([launch.segment_change for launch in ours if launch.segment_change])
    if not (pairs := list(filter(None, map(levelled_pair, ours, theirs)))):
        return FromSegments(local, None)
    least, most = (
        across_paired_launches(estimates, _LEVELLED_LAUNCH_SPREAD, _LEVELLED_LAUNCH_WEIGHT)
        for estimates in ([pair.least for pair in pairs], [pair.most for pair in pairs])
    )
    acquits = may_acquit and len(pairs) > 1
    return FromSegments(local, levelling.Levelled(least, most), 1 if acquits else None)
