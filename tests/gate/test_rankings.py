"""Places, efficiency and what is said of them, from given times."""

import pytest
from markdown_it import MarkdownIt
from support.records import PLATFORM, entry, result

from pytest_recbench.gate.rankings import VariantSet, VariantTimes, build_rankings
from pytest_recbench.gate.results import Ending
from pytest_recbench.records.measurement import Transfer
from pytest_recbench.records.results import REPORT_FORMAT, Report
from pytest_recbench.report import html, markdown, rankings


def variant(case, step_time, *, was=None, samples=None, ranks=2, **others):
    return result(
        entry(step_time=step_time, samples=samples, peak_memory=2**30, collective_bytes=2**20),
        was and entry(step_time=was, samples=samples),
        test_id=f"a.py::test_a[{case}]",
        platform=PLATFORM.model_copy(update={"world_size": ranks}),
        **others,
    )


def report_of(*results, setting="kind", no_result=None):
    no_result = no_result or {}
    variants = VariantSet(setting=setting, ids=(*(one.id for one in results), *no_result))
    times = VariantTimes({one.id: one.metrics["step_time"].value for one in results}, launches=3)
    found, notes = build_rankings([variants], results, no_result, {variants: times})
    return Report(format=REPORT_FORMAT, benchmarks=results, versus=found, notes=notes)


def cases(report):
    return [one.id.partition("[")[2][:-1] for one in report.versus[0].ranking]


def lines(report, width=100):
    return [line for line in rankings.render(report, width) if line]


def test_a_longer_step_wins_if_it_has_enough_more_samples():
    report = report_of(variant("small", 0.01, samples=100), variant("large", 0.02, samples=400))
    assert cases(report) == ["large", "small"]
    assert report.versus[0].ranking[1].change == pytest.approx(1)


def test_step_time_decides_and_is_said_to_if_one_variant_has_no_samples():
    report = report_of(variant("a", 0.02, samples=400), variant("b", 0.01))
    assert cases(report) == ["b", "a"]
    assert "ranked by step time" in report.versus[0].notes[0]


def test_collectives_are_ranked_by_bandwidth():
    small, large = (Transfer(bytes=size, bus_factor=1) for size in (1000, 9000))
    report = report_of(variant("1k", 0.001, transfer=small), variant("9k", 0.003, transfer=large))
    assert (report.versus[0].metric, cases(report)) == ("bus_bandwidth", ["9k", "1k"])


def test_a_collective_of_one_rank_is_not_the_best_for_sending_nothing():
    transfers = {n: Transfer(bytes=1000, bus_factor=(n - 1) / n) for n in (1, 2, 4)}
    results = [variant(n, 0.001 * n, ranks=n, transfer=one) for n, one in transfers.items()]
    report = report_of(*results, setting="world_size")
    assert (report.versus[0].metric, cases(report)) == ("bus_bandwidth", ["2", "4"])


@pytest.mark.parametrize("samples", [100, None])
def test_efficiency_is_relative_to_the_smallest_world(samples):
    sizes = {4: 0.0125, 2: 0.01, 8: 0.02}
    results = [variant(n, step, ranks=n, samples=samples) for n, step in sizes.items()]
    report = report_of(*results, setting="world_size")
    found = dict(zip(cases(report), (s.efficiency for s in report.versus[0].ranking), strict=True))
    assert found == pytest.approx({"2": 1, "4": 0.8, "8": 0.5})


def test_the_page_draws_the_efficiency():
    results = [variant(n, 0.01 * n, ranks=n, samples=100) for n in (1, 2, 4)]
    page = html.report_page(report_of(*results, setting="world_size"), {})
    assert (page.count("<polyline"), "25% on 4" in page) == (1, True)


def test_a_difference_that_costs_nothing_is_a_tie_however_exact():
    report = report_of(variant("a", 0.01), variant("b", 0.01005), variant("c", 0.02))
    assert lines(report)[0] == "test_a by kind: a and b are tied for the best"


def test_a_variant_whose_teardown_failed_cannot_win():
    broken = variant("a", 0.001, ending=Ending("failed", "boom", complete=False))
    report = report_of(broken, variant("b", 0.01), variant("c", 0.02))
    assert (cases(report), "a is left out: its test failed" in lines(report)) == (["b", "c"], True)


def test_a_lone_variant_is_not_called_the_best():
    report = report_of(variant("a", 0.01), no_result={"a.py::test_a[b]": "needs 8 GPUs"})
    assert (report.versus, "needs 8 GPUs" in report.notes[0]) == ([], True)


@pytest.mark.parametrize(
    ("was", "overtaken"), [((0.02, 0.01), True), ((0.02, 0.0199), False), ((None, 0.01), False)]
)
def test_a_new_best_is_announced_only_if_another_was_clearly_better(was, overtaken):
    report = report_of(variant("a", 0.02, was=was[0]), variant("b", 0.04, was=was[1]))
    said = "a has overtaken b, which was ahead in the baselines" in markdown.render(report)
    assert said == overtaken


def test_what_all_variants_share_moves_into_the_title():
    report = report_of(variant("dlrm-row_wise-fp16", 0.01), variant("dlrm-auto-fp16", 0.02))
    assert lines(report)[0] == "test_a[dlrm-fp16] by kind: row_wise is the best"


def test_a_narrow_terminal_keeps_the_change_and_its_interval():
    report = report_of(*(variant(f"sharding_{n}", n / 100, samples=64) for n in (1, 2)))
    shown = lines(report, width=59)
    assert max(map(len, shown)) <= 59
    assert shown[1].split() == ["#", "variant", "throughput", "slower", "95%", "interval", "sent"]


def test_ids_stay_text():
    markup = "<img src=x>```\x1b[0m"
    report = report_of(variant(markup, 0.01), variant("b", 0.02))
    tokens = MarkdownIt().parse(markdown.render(report))
    assert any(
        "<img src=x>```\\x1b[0m is the best" in t.content for t in tokens if t.type == "fence"
    )
    assert "<img" not in html.report_page(report, {})
