"""The allowances that would let a failure through, as the user is to type them."""

import math
import shlex
from collections.abc import Sequence

from pytest_recbench.gate.allowances import OPTION, TRAILER, as_word, exact_pattern, worsening
from pytest_recbench.records.baselines import metric_of
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.results import BenchmarkResult, MetricResult

_ROUND_TO = 5


def allowances_for(result: BenchmarkResult) -> list[str]:
    """The narrowest that cover all for which the gate fails this test."""
    pattern = exact_pattern(result.id)
    if sum(name in result.unchecked for name in result.failing) > 1:
        return [pattern]
    bounds: dict[str, float] = {}
    for name in result.failing:
        leader = METRICS[name].tolerance_from if name in METRICS else None
        if name in result.unchecked or name in result.broken_limits:
            bounds[name] = math.inf
        elif leader in result.failing and leader not in result.unchecked:
            bounds[leader] = max(bounds.get(leader, 0), _bound(name, result.metrics[name]))
        else:
            bounds[name] = max(bounds.get(name, 0), _bound(name, result.metrics[name]))
    return [
        f"{pattern} {as_word(name)}" + (f" +{bound:.0f}%" if math.isfinite(bound) else "")
        for name, bound in bounds.items()
    ]


def _bound(name: str, metric: MetricResult) -> float:
    """In percent. It is the far end of the interval, so that the next run stays within it too."""
    definition = metric_of(name, metric)
    worst = max(map(definition.worsening, metric.interval or ()), default=math.inf)
    worst = max(worst, worsening(name, metric))
    if math.isinf(worst):
        return worst
    return _ROUND_TO * math.ceil(100 * (worst + definition.jitters * 0.01) / _ROUND_TO - 1e-9)


def how_to_allow(allowances: Sequence[str], *, by_commit: bool) -> list[str]:
    """Only a run that is paired with a revision reads commit messages."""
    if by_commit:
        lines = [f"    {TRAILER}: {text}" for text in allowances]
        return ["If this is intended, put this in the message of a commit of the change:", *lines]
    options = shlex.join(word for text in allowances for word in (OPTION, text))
    return [f"To let it through once, add: {options.replace(f'{OPTION} ', f'{OPTION}=')}"]
