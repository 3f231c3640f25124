"""The HTML report, with all styles and charts inline, and a profile's tables as text."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache

import jinja2

from pytest_recbench.diagnosis.traces import OTHER, PHASES
from pytest_recbench.history.runs import History, SeriesKey
from pytest_recbench.records.profiles import Profile
from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.report import charts, failure, rankings, remarks, table, wording
from pytest_recbench.report.remarks import worst_first
from pytest_recbench.report.table import align
from pytest_recbench.units import percent, plural, quantity
from pytest_recbench.version import __version__


def phase_names(profile: Profile) -> list[str]:
    """List a profile's phases in the order of a step, with the user's own after TorchRec's."""
    present = dict.fromkeys(name for rank in profile.ranks for name in rank.phases)
    own = [name for name in present if name not in (*PHASES, OTHER)]
    return [name for name in (*PHASES, *own, OTHER) if name in present]


def render(profile: Profile, numbers: Sequence[int]) -> Iterator[str]:
    yield f"per step, over {plural(profile.steps, 'step')}"
    phases = phase_names(profile)
    for times in (
        [{"step": sum(rank.spent.values()), **rank.spent} for rank in profile.ranks],
        [{name: rank.phases.get(name, 0.0) for name in phases} for rank in profile.ranks],
    ):
        rows = [
            {"rank": str(number), **{name: quantity(time, "s") for name, time in row.items()}}
            for number, row in zip(numbers, times, strict=True)
        ]
        yield from ["", *align(rows)]


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"quantity": quantity, "percent": percent, "plural": plural}
    modules = (charts, failure, rankings, remarks, table, wording)
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in modules}
    environment.globals |= {"phase_names": phase_names, "version": __version__}
    return environment


def report_page(report: Report, history: History, updated: Collection[str] = ()) -> str:
    def past(result: BenchmarkResult) -> object:
        key = SeriesKey.of(result, "step_time")
        return charts.past(key, history.get(key, []))

    results = worst_first(report.benchmarks)
    page = _templates().get_template("report.html")
    return page.render(
        report=report,
        headline=remarks.headline(report, updated),
        results=results,
        names=table.short_names([result.id for result in results]),
        counts=Counter(result.verdict for result in results),
        runs=dict.fromkeys((r.compared_with.name, str(r.platform), r.commit) for r in results),
        past=past,
    )


def profile_page(title: str, profile: Profile, numbers: Sequence[int]) -> str:
    page = _templates().get_template("profile.html")
    return page.render(title=title, profile=profile, numbers=numbers)
