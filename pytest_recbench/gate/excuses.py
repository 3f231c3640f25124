"""When a change of a metric is the environment's doing, and cannot fail a test."""

from pytest_recbench.gate.differences import library_changes
from pytest_recbench.records.baselines import Baseline, Conditions
from pytest_recbench.records.metrics import Metric
from pytest_recbench.records.platform import Platform


def other_environment(
    metric: Metric, baseline: Baseline, run: Conditions, platform: Platform
) -> str | None:
    """Why a change of the metric is not the code's doing, and so must not fail the test."""
    if metric.follows_libraries and (changes := library_changes(baseline.entry, run)):
        return ", ".join(changes)
    pythons = [side.versions.get("python", "").split(".")[:2] for side in (baseline.entry, run)]
    if metric.follows_python and pythons[0] != pythons[1]:
        return f"python {'.'.join(pythons[0])} → {'.'.join(pythons[1])}"
    if metric.follows_gpu and baseline.platform.gpu != platform.gpu:
        return f"the baseline is of {baseline.platform.gpu}"
    return None
