"""One page that needs nothing else: its styles, script and charts are all inline."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

import jinja2

from pytest_recbench.gate.series import History, SeriesKey
from pytest_recbench.records.profiles import Profile
from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.report import (
    account,
    breakdown,
    charts,
    columns,
    culprits,
    failure,
    figures,
    rankings,
    remarks,
    table,
    wording,
)
from pytest_recbench.report.remarks import worst_first
from pytest_recbench.units import percent, plural, quantity
from pytest_recbench.version import __version__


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
    modules = {
        "account": account,
        "culprits": culprits,
        "failure": failure,
        "breakdown": breakdown,
        "charts": charts,
        "figures": figures,
        "columns": columns,
        "rankings": rankings,
        "remarks": remarks,
    }
    environment.globals |= {**modules, "wording": wording, "version": __version__}
    return environment


def report_page(report: Report, history: History) -> str:
    def past(result: BenchmarkResult) -> object:
        key = SeriesKey.of(result, "step_time")
        return figures.past(key, history.get(key, []))

    results = worst_first(report.benchmarks)
    page = _templates().get_template("report.html")
    return page.render(
        report=report,
        results=results,
        names=table.short_names([result.id for result in results]),
        counts=Counter(result.verdict for result in results),
        runs=dict.fromkeys((r.compared_with.name, str(r.platform), r.commit) for r in results),
        past=past,
    )


def profile_page(title: str, profile: Profile, numbers: Sequence[int]) -> str:
    page = _templates().get_template("profile.html")
    return page.render(title=title, profile=profile, numbers=numbers)
