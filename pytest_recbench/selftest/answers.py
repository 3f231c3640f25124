"""Checking the self-test's results against the known answers.

`resolution_of` also estimates the smallest slowdown that this machine can detect.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.report.wording import movement
from pytest_recbench.selftest import known
from pytest_recbench.units import percent, plural, quantity

Outcome = Literal["right", "wrong", "unsure", "skipped"]
_TIME_ERROR = 0.1
_PROFILE_ERROR = 0.25
_COUNTING_COST = 0.05
_MEMORY_ERROR = 0.02


class Answer(BaseModel):
    """The outcome of one check."""

    check: str
    outcome: Outcome
    detail: str


class NoResultError(Exception):
    """A benchmark that a check needs was skipped, or broke."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        self.outcome, self.detail = outcome, detail


@dataclass(frozen=True)
class Results:
    """One run's results, by test name. Looking up one that is missing raises `NoResultError`."""

    report: Report

    def __getitem__(self, test: str) -> BenchmarkResult:
        for result in self.report.benchmarks:
            if _name(result.id) == test:
                if result.error:
                    raise NoResultError("wrong", result.error)
                return result
        for id_, reason in self.report.no_result.items():
            if _name(id_) == test:
                broke = id_ in self.report.failed_otherwise
                raise NoResultError("wrong" if broke else "skipped", reason)
        raise NoResultError("wrong", f"{test} did not run")

    def value(self, test: str, metric: str) -> float:
        result = self[test]
        if metric not in result.metrics or metric in result.unstable:
            why = (result.unavailable | result.unstable).get(metric, "it was not taken")
            raise NoResultError("wrong", f"no {metric}: {why}")
        return result.metrics[metric].value

    def paired(self, test: str) -> BenchmarkResult:
        """Return a test's result, which must have step times from both sides."""
        self.value(test, "step_time")
        result = self[test]
        if (step_time := result.metrics["step_time"]).baseline is None:
            raise NoResultError(
                "wrong",
                "the other side did not run. If a GPU takes one process at a time, pair with "
                f"--recbench-pairing sequential\n{' '.join(step_time.detail)}",
            )
        return result


Finding = tuple[Outcome, str]
Judge = Callable[[Results], Finding]


def _name(test_id: str) -> str:
    return test_id.partition("::")[2]


def _finding(is_right: bool, detail: str) -> Finding:
    return "right" if is_right else "wrong", detail


def _near(value: float, truth: float, error: float) -> bool:
    return abs(value - truth) <= error * truth


def _on_gpu(result: BenchmarkResult) -> bool:
    return result.platform.device_type.accelerator


def counting_is_free(results: Results) -> Finding:
    """Check that taking the counters does not slow down later operators."""
    change = results.value("test_counting", "ratio") - 1
    most = _COUNTING_COST if _on_gpu(results["test_counting"]) else _TIME_ERROR
    return _finding(change < most, f"an operator costs {percent(change)} afterwards")


def kernel_length(test: str, results: Results) -> Finding:
    """Check that the measured times match those of the same step in a plain loop."""
    truth, result = results.value(test, "truth"), results[test]
    assert result.timing
    assert result.timing.p50
    figures = {"step": results.value(test, "step_time"), "median": result.timing.p50}
    if _on_gpu(result):
        figures["device"] = results.value(test, "device_time")
    shown = ", ".join(f"{name} {quantity(value, 's')}" for name, value in figures.items())
    is_right = all(_near(value, truth, _TIME_ERROR) for value in figures.values())
    return _finding(is_right, f"{shown}; a plain loop takes {quantity(truth, 's')}")


def allocation(results: Results) -> Finding:
    """Check that peak memory matches a known allocation."""
    peak = results.value("test_memory", "peak_memory")
    before = results.value("test_memory_of_product", "peak_memory")
    is_right = _near(peak, known.ALLOCATION, _MEMORY_ERROR)
    if not _on_gpu(results["test_memory"]):
        peak -= before  # A CPU rank's figure is that of its whole process.
        is_right = _near(peak, known.ALLOCATION, _TIME_ERROR)
    return _finding(is_right, f"{quantity(peak, 'B')} for {quantity(known.ALLOCATION, 'B')}")


def counts(results: Results) -> Finding:
    """Check the counts of operators, host reads and kernel launches."""
    expected = {"ops": known.LAUNCHES + known.HOST_READS, "host_reads": known.HOST_READS}
    if _on_gpu(results["test_counters"]):
        # It also waits for the device, for a stream, and for a copy, which is an operator.
        expected = {"ops": expected["ops"] + 1, "host_reads": known.HOST_READS + 3}
        expected["kernel_launches"] = known.LAUNCHES
    found = {name: results.value("test_counters", name) for name in expected}
    shown = ", ".join(f"{name} {found[name]:g} of {count}" for name, count in expected.items())
    return _finding(found == expected, shown)


def no_leak(results: Results) -> Finding:
    kept = results.value("test_no_leak", "retained_bytes")
    return _finding(kept == 0, f"{quantity(kept, 'B')} kept by a step of collectives")


def graph_memory(results: Results) -> Finding:
    """Check that peak memory includes an allocation inside a CUDA graph."""
    peak = results.value("test_graph", "peak_memory")
    is_right = _near(peak, known.ALLOCATION, _MEMORY_ERROR)
    return _finding(is_right, f"{quantity(peak, 'B')} for {quantity(known.ALLOCATION, 'B')}")


def collective(name: str, results: Results) -> Finding:
    """Check that a collective ran. The test itself verifies the data."""
    test = f"test_collective[{name}]"
    ranks = results[test].world_size
    return _finding(
        results.value(test, "collective_calls") > 0, f"verified on {plural(ranks, 'rank')}"
    )


def sharded_step(results: Results) -> Finding:
    """Check that a sharded model ran. The test itself asserts that the loss falls."""
    tables = results.value("test_sharded", "plan")
    return "right", f"{tables:g} tables, and the loss falls"


def identical_code(results: Results) -> Finding:
    """Check that comparing identical code gives the verdict `unchanged`."""
    result = results.paired("test_identical")
    detail = f"{result.verdict}: {movement('step_time', result.metrics['step_time'])}"
    if result.verdict == "inconclusive":
        return "unsure", detail
    return _finding(result.verdict == "unchanged", detail)


def planted_slowdown(results: Results) -> Finding:
    """Check that the planted slowdown fails the gate, and is measured at about its true size."""
    result = results.paired("test_planted")
    truth = (known.SHORT + known.SLOWED) / (known.SHORT + known.LONG) - 1
    metric = result.metrics["step_time"]
    is_right = "step_time" in result.failing and _near(metric.change or 0, truth, _PROFILE_ERROR)
    return _finding(is_right, f"{movement('step_time', metric)}, for {percent(truth)}")


def planted_line(results: Results) -> Finding:
    """Check that the diagnosis names the slowed line, and the profile gives it its true time."""
    step, result = results.value("test_planted", "step_time"), results.paired("test_planted")
    activities = result.profile.breakdown if result.profile else []
    on_line = [activity for activity in activities if activity.code == "kernel(length)"]
    if not on_line or not any(on_line[0].place in line for line in result.diagnosis):
        return "wrong", f"the diagnosis is: {'; '.join(result.diagnosis) or 'none'}"
    seconds = sum(activity.seconds for activity in on_line)
    truth = step * known.SLOWED / (known.SHORT + known.SLOWED)
    detail = f"{on_line[0].place} takes {quantity(seconds, 's')}, for {quantity(truth, 's')}"
    return _finding(_near(seconds, truth, _PROFILE_ERROR), detail)


class Resolution(BaseModel):
    """The smallest slowdown that this machine can detect, with advice for lowering it."""

    slowdown: float
    """The width of the step time's interval, as a share. A slowdown this large is clear of zero."""
    seconds: float
    """The time spent measuring."""
    advice: list[str]


def resolution_of(
    identical: BenchmarkResult, results: Sequence[BenchmarkResult]
) -> Resolution | None:
    """Estimate the resolution from a paired run of identical code, or None if it has no interval.

    `results` supply the machine's state, for the advice.
    """
    if not (interval := identical.metrics["step_time"].interval):
        return None
    low, high = interval
    return Resolution(
        slowdown=high - low, seconds=identical.measuring_time, advice=_advice(identical, results)
    )


def _advice(identical: BenchmarkResult, results: Sequence[BenchmarkResult]) -> list[str]:
    states = [result.profile.state for result in results if result.profile]
    state = {name: value for one in states for name, value in one.items()}
    platform, advice = identical.platform, []
    if busy := state.get("other busy processes"):
        advice.append(f"stop the other busy processes: {busy}")
    if (throttling := state.get("GPU throttling", "none")) not in ("none", "unknown"):
        advice.append(f"lock the GPU's clock below where it throttles ({throttling})")
    if platform.cores and platform.cores <= platform.world_size:
        advice.append("give it more cores than ranks")
    advice.append("raise --recbench-budget: four times as long can halve this figure")
    return advice
