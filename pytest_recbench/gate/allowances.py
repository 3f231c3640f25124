"""Allowances: `PATTERN [METRIC [+N%]]` lets one intended change through."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.stats.intervals import ROUNDING
from pytest_recbench.ids import function_of
from pytest_recbench.records.baselines import Criteria, metric_of
from pytest_recbench.records.metrics import METRICS, PHASE, Metric
from pytest_recbench.records.results import Gap, MetricResult, Waiver
from pytest_recbench.settings.values import metric_name

OPTION = "--recbench-allow"
TRAILER = "Recbench-Allow"

# A pattern has no spaces, except within the brackets of a test's parameters.
_GRAMMAR = re.compile(r"(?P<pattern>\S*\[.*\]\S*|\S+)(?:\s+(?P<metric>\S+))?(?:\s+(?P<bound>.+))?")
_BOUND = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+))\s*%")
_WILDCARDS = {"*": ".*", "?": ".", r"\*": r"\*", r"\?": r"\?"}


class Allows(Protocol):
    """Whatever can let a test's failure through: an allowance, or an updated baseline."""

    @property
    def waiver(self) -> Waiver: ...
    def covers_change(self, name: str, metric: MetricResult) -> bool: ...
    def covers_gap(self, name: str, gap: Gap, *, taken: bool) -> bool: ...
    def sets(self, criteria: Criteria | None) -> bool:
        """Tell whether this accepts `criteria` as the test's new gate, tolerances and limits."""
        ...


@dataclass(frozen=True)
class Allowance:
    """One `--recbench-allow` option, or one `Recbench-Allow` line of a commit message."""

    waiver: Waiver
    pattern: str
    metric: str | None = None
    """The metric that may change. None allows anything, including a skip or a removal."""
    bound: float = math.inf
    """The most by which the metric may get worse: 0.2 is 20% more cost."""

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        # Brackets are literal, unlike in a shell, because so many test ids have them.
        parts = re.findall(r"\\[*?]|\*+|.", self.pattern, re.DOTALL)
        parts = ["*" if part.startswith("*") else part for part in parts]
        return re.compile("".join(_WILDCARDS.get(p) or re.escape(p) for p in parts), re.DOTALL)

    def matches(self, test_id: str) -> bool:
        """Tell whether the pattern matches the test's id, file or name, parameters optional."""
        function = function_of(test_id)
        parts, parameters = function.split("::"), test_id.removeprefix(function)
        names = ["::".join(parts[start:]) for start in range(len(parts))]
        candidates = [parts[0], *names, *(name + parameters for name in names)]
        return any(map(self._expression.fullmatch, candidates))

    def covers_change(self, name: str, metric: MetricResult) -> bool:
        if self.metric is None:
            return True
        if self.metric not in (as_word(name), _parent_metric(metric_of(name, metric))):
            return False
        return worsening(name, metric) <= self.bound + ROUNDING

    def covers_gap(self, name: str, gap: Gap, *, taken: bool) -> bool:
        """Tell whether the metric may go unchecked. A bounded allowance needs a comparison."""
        return self.metric in (None, as_word(name)) and self.bound == math.inf

    def sets(self, criteria: Criteria | None) -> bool:
        return False


def as_word(metric: str) -> str:
    """Replace the spaces in a phase's name, since they separate the fields of an allowance."""
    return re.sub(r"\s", "_", metric)


def _parent_metric(metric: Metric) -> str | None:
    """Return the metric that this one derives from, if any. Allowing that one allows both."""
    return "step_time" if metric.rate_of else metric.tolerance_from


def worsening(name: str, metric: MetricResult) -> float:
    """Return the estimated worsening: infinite for a rise from zero or a changed plan."""
    return math.inf if metric.change is None else metric_of(name, metric).worsening(metric.change)


def parse_allowance(text: str, source: str) -> Allowance:
    """Parse an allowance, or raise a `RecbenchError` that names its `source`."""
    text = text.strip()
    if len(text) > 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]  # as when the option's argument is pasted into a commit message
    found = _GRAMMAR.fullmatch(text)
    example = "write a pattern, or one with a metric and a bound, as in 'test_a* step_time +20%'"
    if found is None:
        raise RecbenchError(f"{source}: {example}")
    waiver, name = Waiver(text=text, source=source), found["metric"]
    if name is None:
        return Allowance(waiver, found["pattern"])
    try:
        metric_name(name)
    except ValueError as error:
        problem = example if _BOUND.fullmatch(name) else error
        raise RecbenchError(f"{source}: {text!r}: {problem}") from None
    if found["bound"] is None:
        return Allowance(waiver, found["pattern"], name)
    if not (percentage := _BOUND.fullmatch(found["bound"])):
        raise RecbenchError(f"{source}: {text!r}: write the bound as a percentage, such as +20%")
    bound = float(percentage[1]) / 100
    if bound < 0:
        # For a figure that the test records, a negative bound implies that higher is better.
        metric = METRICS.get(name) or Metric(name, "", higher_is_better=not name.startswith(PHASE))
        if not metric.higher_is_better:
            raise RecbenchError(f"{source}: {text!r}: less {name} is no regression; write +N%")
        bound = metric.worsening(bound)
    return Allowance(waiver, found["pattern"], name, bound)


def read_trailers(commits: Iterable[tuple[str, str]]) -> tuple[list[Allowance], list[str]]:
    """Return the allowances in these commits' messages, and a message for each malformed one.

    Unlike git, this takes a trailer from any paragraph, where several `-m` options put them. A
    malformed one is only reported, since a commit that has been pushed is hard to fix.
    """
    allowances, problems = [], []
    for commit, message in commits:
        for text in re.findall(rf"^{TRAILER}[ \t]*:(.*)$", message, re.MULTILINE | re.IGNORECASE):
            try:
                allowances.append(parse_allowance(text, f"commit {commit[:12]}"))
            except RecbenchError as error:
                problems.append(f"{TRAILER} not understood in {error}")
    return allowances, problems


def exact_pattern(test_id: str) -> str:
    """Return a pattern that matches this test, with its wildcards and whitespace made safe."""
    function, bracket, parameters = re.sub(r"[*?]", r"\\\g<0>", test_id).partition("[")
    return re.sub(r"\s", "?", function) + bracket + re.sub(r"[^\S ]", "?", parameters)


def allowance_for_whole_test(allowances: Iterable[Allowance], test_id: str) -> Allowance | None:
    """Return the first allowance that covers the whole test, and not just one metric."""
    return next((one for one in allowances if not one.metric and one.matches(test_id)), None)
