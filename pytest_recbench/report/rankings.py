"""The tables of ranked variants, which all forms of report share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.results import BenchmarkResult, RankedVariant, Ranking, Report
from pytest_recbench.report.table import align, short_names
from pytest_recbench.report.wording import printable
from pytest_recbench.units import percent, plural, quantity

_BESIDE = {"memory": "peak_memory", "sent": "collective_bytes"}
_HEADINGS = {"throughput": "throughput", "bus_bandwidth": "busbw"}


@dataclass(frozen=True)
class RankingTable:
    """What is shown of one ranking."""

    ranking: Ranking
    title: str
    rows: list[dict[str, str]]
    """By heading. No column is empty."""
    remarks: list[str]


def tables(report: Report) -> Iterator[RankingTable]:
    results = {result.id: result for result in report.benchmarks}
    names = short_names(list(results))
    for ranking in report.versus:
        best = ranking.ranking[0].id
        shared, labels = _labels([*(one.id for one in ranking.ranking), *ranking.left_out])
        test = names[best].partition("[")[0] + (f"[{shared}]" if shared else "")
        sharing = Counter(one.place for one in ranking.ranking)
        rows = [
            {
                "#": f"{one.place}{'=' * (sharing[one.place] > 1)}",
                "variant": labels[one.id],
                **_figures(ranking, one, results[one.id]),
            }
            for one in ranking.ranking
        ]
        filled = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        yield RankingTable(
            ranking,
            printable(f"{test} by {ranking.setting}: {_winners(ranking, labels)}"),
            [{heading: printable(row[heading]) for heading in filled} for row in rows],
            list(map(printable, _remarks(ranking, labels, results[best]))),
        )


def render(report: Report, width: int) -> Iterator[str]:
    """Yield the rankings for the terminal. If it is narrow, the main table's columns go first."""
    for table in tables(report):
        spare = ["sent", "memory"] + ["step"] * (table.ranking.metric != "step_time")
        rows = table.rows
        while max(map(len, lines := align(rows))) > width and spare:
            dropped = spare.pop()
            rows = [{name: text for name, text in row.items() if name != dropped} for row in rows]
        yield from ["", table.title, *lines, *table.remarks]
    if report.versus:
        yield ""


def _labels(ids: Sequence[str]) -> tuple[str, dict[str, str]]:
    """Split the cases' names into what all share and the rest, as 'dlrm' and 'row_wise'."""
    cases = [test_id.partition("[")[2].removesuffix("]").split("-") for test_id in ids]
    most = min(map(len, cases)) - 1
    before = min(most, _parts_shared(cases))
    after = min(most - before, _parts_shared([case[::-1] for case in cases]))
    shared = cases[0][:before] + cases[0][len(cases[0]) - after :]
    own = ["-".join(case[before : len(case) - after]) for case in cases]
    return "-".join(shared), dict(zip(ids, own, strict=True))


def _parts_shared(cases: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*cases, strict=False))))


def _winners(ranking: Ranking, labels: Mapping[str, str]) -> str:
    *others, last = [labels[one.id] for one in ranking.ranking if one.place == 1]
    if not others:
        return f"{last} is the best"
    if len(others) + 1 == len(ranking.ranking):
        return "all are tied"
    return f"{', '.join(others)} and {last} are tied for the best"


def _figures(ranking: Ranking, one: RankedVariant, result: BenchmarkResult) -> dict[str, str]:
    row = {"step": quantity(one.step_time, "s")}
    if heading := _HEADINGS.get(ranking.metric):
        row[heading] = quantity(one.value, METRICS[ranking.metric].unit)
    behind = one is not ranking.ranking[0]
    row["slower"] = percent(one.change) if behind else ""
    measured = behind and ranking.launches
    row["95% interval"] = " to ".join(map(percent, one.interval)) if measured else ""
    row["efficiency"] = "" if one.efficiency is None else f"{one.efficiency:.0%}"
    for heading, name in _BESIDE.items():
        metric = result.metrics.get(name)
        row[heading] = quantity(metric.value, metric.unit) if metric and metric.value else ""
    return row


def _remarks(ranking: Ranking, labels: Mapping[str, str], best: BenchmarkResult) -> Iterator[str]:
    if ranking.previous_best:
        compared_with = best.compared_with
        where = f"at {compared_with}" if compared_with.paired else "in the baselines"
        was = labels[ranking.previous_best]
        yield f"{labels[best.id]} has overtaken {was}, which was ahead {where}"
    for test_id, reason in ranking.left_out.items():
        yield f"{labels[test_id]} is left out: {reason}"
    yield from ranking.notes
    if ranking.launches:
        yield f"from {plural(ranking.launches, 'further launch')} of each variant"
