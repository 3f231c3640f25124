"""How much a measured metric has changed, from the figures of two sets of launches."""

import math
from dataclasses import replace

from pytest_recbench.gate import levelling
from pytest_recbench.gate.sharpening import FromSegments
from pytest_recbench.gate.stats.intervals import Estimate, between_launches
from pytest_recbench.records.baselines import Entry, Reading
from pytest_recbench.records.device_types import DeviceType
from pytest_recbench.records.metrics import METRICS, Metric

STEP_TIME_AND_RATES = ["step_time", *(name for name, one in METRICS.items() if one.rate_of)]
"""Throughput and bandwidths follow from the step time, so their costs change alike."""
WITH_MEAN_STEP_TIME = [*STEP_TIME_AND_RATES, "mean_step_time"]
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
        estimate = replace(corrected, raw=raw).widened(
            _CORRECTION_ERROR * (raw.center - corrected.center)
        )
    for stalls in filter(None, (current.stalls, baseline.stalls)):
        estimate = estimate.widened(stalls.standard_error / (1 + stalls.share))
    return _from_below_floor(estimate, metric, baseline)


def _from_below_floor(estimate: Estimate, metric: Metric, baseline: Reading) -> Estimate:
    """A floor says how much is worth failing for, and must not make a tenfold rise seem doubtful.

    It shortens the change, so the error is shortened alike and stays the same share of the change.
    The floor of a time per step only stands for the clock's resolution.
    """
    if estimate.center <= 0 or not 0 < baseline.value < metric.floor or metric.timed:
        return estimate
    share = estimate.center / (estimate.center + math.log(metric.floor / baseline.value))
    return replace(estimate, standard_error=share * estimate.standard_error)


def from_stored_segments(name: str, current: Entry, baseline: Entry) -> FromSegments | None:
    """Only for the same libraries, since an upgrade can change every segment alike."""
    if name not in WITH_MEAN_STEP_TIME or current.versions != baseline.versions:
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
    """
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
    """The growth in a CPU rank's memory that is libraries and other tests' files."""
    if current.shared is None or baseline.shared is None:
        return 0.0
    return current.shared - baseline.shared


def _costs(metric: Metric, reading: Reading, drift_share: float = 0.0) -> list[float]:
    values = reading.launches or [max(reading.value, 1e-12)]
    references = reading.drift.seconds if reading.drift else [1.0] * len(values)
    return [
        metric.sign * math.log(max(value, metric.floor)) - drift_share * math.log(reference)
        for value, reference in zip(values, references, strict=True)
    ]
