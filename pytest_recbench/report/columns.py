"""Which table a result belongs in, and its cells there. Each metric brings its own column."""

from dataclasses import dataclass
from typing import ClassVar

from pytest_recbench.gate.verdicts import worst
from pytest_recbench.records.metrics import METRICS, Table
from pytest_recbench.records.results import BenchmarkResult
from pytest_recbench.report.remarks import failed_despite_verdict, is_allowed
from pytest_recbench.report.wording import interval
from pytest_recbench.units import percent, quantity


@dataclass(frozen=True)
class Cell:
    """In a narrow terminal, columns are left out from the lowest priority up."""

    DETAIL: ClassVar[int] = 0
    OPTIONAL: ClassVar[int] = 1
    USEFUL: ClassVar[int] = 2
    ESSENTIAL: ClassVar[int] = 3

    text: str
    priority: int = ESSENTIAL


def table_of(result: BenchmarkResult) -> Table:
    if result.simulation:
        return "simulations"
    if "step_time" not in result.metrics:
        return "counters"
    if result.transfer or "bus_bandwidth" in result.metrics:
        return "collectives"
    return "inference" if "model_size" in result.metrics else "steps"


def row_of(result: BenchmarkResult, *, show_ranks: bool = False) -> dict[str, Cell]:
    """By heading. All results of one table have the same headings."""
    table, step = table_of(result), result.metrics.get("step_time")
    row = {"ranks": Cell(str(result.world_size) if show_ranks else "")}
    for name, metric in METRICS.items():
        if metric.column and table in metric.column.tables:
            found = result.metrics.get(name)
            row[metric.column.heading] = Cell(
                quantity(found.value, found.unit) if found else "",
                Cell.ESSENTIAL if metric.column.essential else Cell.OPTIONAL,
            )
            if name == "step_time":
                row |= _about_the_step(result, table)
            elif name == "peak_memory" and result.simulation:
                needs = result.simulation.memory_range
                row["at most"] = Cell(quantity(needs[1], "B") if needs else "", Cell.USEFUL)
    if "mean" in row and row["mean"].text == row["step"].text:
        row["mean"] = Cell("", Cell.OPTIONAL)
    for activity in ("planning", "compile", "export"):
        row[activity] = _seconds(result.setup_times.get(activity), Cell.DETAIL)
    timing = result.timing
    warmup = timing.warmup_time if timing and timing.warmup_steps else None
    row["warm-up"] = _seconds(warmup, Cell.DETAIL)
    row["change"] = Cell(percent(step.change) if step and step.change is not None else "")
    row["95% interval"] = Cell(interval(step) if step and step.launches else "")
    counters = [
        one for name, one in result.metrics.items() if name in METRICS and METRICS[name].exact
    ]
    beside_timings = counters and table not in ("counters", "simulations")
    row["counters"] = Cell(worst(counters) if beside_timings else "", Cell.USEFUL)
    row["verdict"] = Cell(_verdict(result))
    return row


def cells(result: BenchmarkResult) -> dict[str, str]:
    """The texts of a result's row, for the forms of report that choose their own columns."""
    return {heading: cell.text for heading, cell in row_of(result).items()}


def _about_the_step(result: BenchmarkResult, table: Table) -> dict[str, Cell]:
    if simulation := result.simulation:
        return {
            "exposed": _seconds(simulation.exposed_communication, Cell.USEFUL),
            "imbalance": Cell(f"{simulation.imbalance:.0%}", Cell.OPTIONAL),
        }
    timing = result.timing
    p50, p90, p99 = (timing.p50, timing.p90, timing.p99) if timing else (None, None, None)
    if table == "steps":
        return {"p90": _seconds(p90, Cell.ESSENTIAL)}
    # Those who serve a model or tune a network read the tail.
    return {
        "p50": _seconds(p50, Cell.OPTIONAL),
        "p90": _seconds(p90, Cell.OPTIONAL),
        "p99": _seconds(p99, Cell.ESSENTIAL),
    }


def _seconds(value: float | None, priority: int) -> Cell:
    return Cell(quantity(value, "s") if value else "", priority)


def _verdict(result: BenchmarkResult) -> str:
    if failed_despite_verdict(result):
        return f"{result.verdict} (failed)"
    if is_allowed(result):
        return f"{result.verdict} (allowed)"
    if result.outcome == "xfailed":
        return f"{result.verdict} (xfail)"
    if not any(metric.gated for metric in result.metrics.values()):
        return f"{result.verdict} (not gated)"
    return result.verdict
