"""Allowances: `PATTERN [METRIC [+N%]]` lets one intended change through."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from pytest_recbench.errors import RecbenchError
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
_ROUNDING = 1e-9


class Allows(Protocol):
    """Whatever can let a test's failure through: an allowance, or an updated baseline."""

    @property
    def waiver(self) -> Waiver: ...
    def covers_change(self, name: str, metric: MetricResult) -> bool: ...
    def covers_gap(self, name: str, gap: Gap, *, taken: bool) -> bool: ...
    def sets(self, criteria: Criteria | None) -> bool: ...


@dataclass(frozen=True)
class Allowance:
    """One `--recbench-allow` option, or one `Recbench-Allow` line of a commit message."""

    waiver: Waiver
    pattern: str
    metric: str | None = None
    """None allows anything of the test, a skip or a removal too."""
    bound: float = math.inf
    """The most by which the metric may get worse: 0.2 is 20% more cost."""

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        # Brackets are literal, unlike in a shell, because so many test ids have them.
        parts = re.findall(r"\\[*?]|\*+|.", self.pattern, re.DOTALL)
        parts = ["*" if part.startswith("*") else part for part in parts]
        return re.compile("".join(_WILDCARDS.get(p) or re.escape(p) for p in parts), re.DOTALL)

    def matches(self, test_id: str) -> bool:
        """By its id, its file, or its name within the file, with or without its parameters."""
        function = function_of(test_id)
        parts, parameters = function.split("::"), test_id.removeprefix(function)
        names = ["::".join(parts[start:]) for start in range(len(parts))]
        candidates = [parts[0], *names, *(name + parameters for name in names)]
        return any(map(self._expression.fullmatch, candidates))

    def covers_change(self, name: str, metric: MetricResult) -> bool:
        if self.metric is None:
            return True
        if self.metric not in (as_word(name), _leader(metric_of(name, metric))):
            return False
        return worsening(name, metric) <= self.bound + _ROUNDING

    def covers_gap(self, name: str, gap: Gap, *, taken: bool) -> bool:
        """A bound cannot be checked on a metric that was not compared."""
        return self.metric in (None, as_word(name)) and self.bound == math.inf

    def sets(self, criteria: Criteria | None) -> bool:
        return False


def as_word(metric: str) -> str:
    """A phase's name may have spaces, which in an allowance would end it."""
    return re.sub(r"\s", "_", metric)


def _leader(metric: Metric) -> str | None:
    """The metric of which this one is another view. Allowing that one allows both."""
    return "step_time" if metric.rate_of else metric.tolerance_from


def worsening(name: str, metric: MetricResult) -> float:
    """The best estimate. A rise from zero and a changed plan have no size, so exceed any bound."""
    return math.inf if metric.change is None else metric_of(name, metric).worsening(metric.change)


def parse_allowance(text: str, source: str) -> Allowance:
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
        # Of a figure that the test records, the sign says that more is better.
        metric = METRICS.get(name) or Metric(name, "", higher_is_better=not name.startswith(PHASE))
        if not metric.higher_is_better:
            raise RecbenchError(f"{source}: {text!r}: less {name} is no regression; write +N%")
        bound = metric.worsening(bound)
    return Allowance(waiver, found["pattern"], name, bound)


def read_trailers(commits: Iterable[tuple[str, str]]) -> tuple[list[Allowance], list[str]]:
    """The allowances in these commits' messages, and what is wrong with the others.

    Unlike git, this takes a trailer from any paragraph, where several `-m` options put them. A
    malformed one is only reported, since a commit that has been pushed is hard to mend.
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
    """A pattern for this test alone."""
    function, bracket, parameters = re.sub(r"[*?]", r"\\\g<0>", test_id).partition("[")
    return re.sub(r"\s", "?", function) + bracket + re.sub(r"[^\S ]", "?", parameters)


def allowing_all(allowances: Iterable[Allowance], test_id: str) -> Allowance | None:
    return next((one for one in allowances if not one.metric and one.matches(test_id)), None)
