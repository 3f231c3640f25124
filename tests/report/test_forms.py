import csv
import shutil
from datetime import datetime, timedelta, timezone

import pytest
from markdown_it import MarkdownIt
from support.profiles import event, profile_of
from support.records import entry, plan, result

from pytest_recbench.cli.main import main
from pytest_recbench.history.runs import append_run, read_history
from pytest_recbench.records.files import write_file
from pytest_recbench.records.results import REPORT_FORMAT, Report

MARKUP = "=a.py::t[<img src=x onerror=alert(1)>|`b`|</template></script>**c** @d [e](f)\"']"
PROFILE = profile_of([event(MARKUP, 0, 10)], [event("aten::mm", 0, 20)])
PLAN = plan(**{MARKUP: ("row_wise", [0, 1])})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_report(folder, others):
    slow = result(
        entry(step_time=0.02, plan=PLAN, profile=PROFILE),
        entry(step_time=0.01, plan=PLAN),
        test_id=MARKUP,
        diagnosis=[f"Python at {MARKUP} ```"],
    )
    fine = [
        result(
            entry(
                step_time=0.01,
                bus_bandwidth=1e6 * (n + 1),
                profile=PROFILE,
                settings={"size": 2 ** (n % 20)},
            ),
            entry(step_time=0.01, settings={"size": 2 ** (n % 20)}),
            test_id=f"a.py::test_{n // 20}[{2 ** (n % 20)}B]" if n % 20 < 10 else f"a.py::fine{n}",
        )
        for n in range(others)
    ]
    report = Report(
        format=REPORT_FORMAT, benchmarks=[*fine, slow], failed_otherwise=["a.py::crashed"]
    )
    write_file(folder / "report.json", report)


def test_ids_stay_text_in_markdown_and_csv(folder):
    write_report(folder, 1)
    assert main(["report", "report.json", "--markdown=r.md", "--csv=r.csv"]) == 0
    tokens = MarkdownIt().enable("table").parse((folder / "r.md").read_text())
    inline = [child for token in tokens for child in token.children or []]
    assert [t.content for t in inline if t.type == "code_inline"].count(MARKUP[7:]) == 2
    assert not {"html_inline", "link_open", "image"} & {token.type for token in inline}
    (fence,) = [token.content for token in tokens if token.type == "fence"]
    assert f"Python at {MARKUP} ```\n" in fence
    assert "1 test failed without a verdict: a.py::crashed" in (folder / "r.md").read_text()
    rows = list(csv.DictReader((folder / "r.csv").read_text().splitlines()))
    (slow,) = [row for row in rows if row["verdict"] == "regressed"]
    assert (slow["id"], float(slow["change"])) == (f"'{MARKUP}", pytest.approx(1))


def test_a_page_of_a_thousand_works_offline_in_chromium(folder):
    write_report(folder, 999)
    assert main(["report", "report.json", "--html=r.html", "--markdown=r.md"]) == 0
    assert len((folder / "r.md").read_text()) < 65_536
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (chromium := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, seen = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.set_default_timeout(300_000)
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda item: seen.append(item))
        page.on("request", lambda request: seen.append(request.url))
        page.goto((folder / "r.html").as_uri())
        first = page.locator("details").first
        assert first.locator(".name").text_content() == MARKUP[7:]
        assert f"Python at {MARKUP}" in first.inner_text()
        assert page.locator("img").count() == 0
        assert page.locator("details table").count() == 2, "closed rows cost no elements"
        assert page.get_by_text("Bus bandwidth by message size").count() == 50
        page.get_by_label("Filter by name").fill("fine998")
        row = page.locator("details:visible")
        row.locator("summary").click()
        row.get_by_text("Working and waiting").wait_for()
        page.get_by_role("button", name="999").click()
        assert page.get_by_text("No benchmark matches").is_visible()
    assert seen == [(folder / "r.html").as_uri()]


@pytest.mark.parametrize("form", ["markdown", "html", "csv"])
def test_every_form_says_why_a_counter_was_not_checked(folder, form):
    found = result(entry(flops=1), entry(flops=1, ops=1), unavailable={"ops": "seven to nine"})
    write_file(folder / "report.json", Report(format=REPORT_FORMAT, benchmarks=[found]))
    main(["report", "report.json", f"--{form}=out"])
    assert "seven to nine" in (folder / "out").read_text()


def test_a_comparison_fails_for_an_error_of_the_run_itself(folder, capsys):
    report = Report(format=REPORT_FORMAT, benchmarks=[result(entry(ops=1))], errors=["disk full"])
    write_file(folder / "report.json", report)
    assert main(["compare", "report.json", "report.json"]) == 1
    assert "disk full" in capsys.readouterr().out


def test_a_report_never_replaces_its_source(folder, capsys):
    write_report(folder, 0)
    assert main(["report", "report.json", "--html=report.json"]) == 2
    assert "is being read" in capsys.readouterr().err


def test_history_names_the_commit_and_the_upgrade(folder, capsys):
    start = datetime(2026, 1, 1, tzinfo=timezone.utc)
    for day in range(12):
        time = 0.05 if day == 2 else 0.01 if day < 7 else 0.012
        versions = {"torch": "2.13" if day < 7 else "2.14"}
        run = result(entry(step_time=time, versions=versions, commit=f"c{day}"))
        other = result(entry(step_time=0.01 * (1 + day), samples=day + 1), test_id="a.py::resized")
        report = Report(format=REPORT_FORMAT, time=start + timedelta(day), benchmarks=[run, other])
        append_run(folder / "history", report)
    assert main(["history", "history"]) == 0
    output = capsys.readouterr().out
    assert "+20.0% at c7 (2026-01-08), after c6: 10.0 ms → 12.0 ms; torch 2.13 → 2.14" in output
    assert "1 of 13 series changed, in 12 runs; 1 outlier set aside" in output
    assert main(["history", "history", "-k", "absent"]) == 2


def test_history_keeps_workloads_apart_that_take_turns_and_counts_a_copy_once(folder):
    start = datetime(2026, 1, 1, tzinfo=timezone.utc)
    for day in range(6):
        run = result(entry(step_time=1 + day, samples=1 + day % 2))
        report = Report(format=REPORT_FORMAT, time=start + timedelta(day), benchmarks=[run])
        for _ in range(2):
            append_run(folder / "history", report)
    history = read_history([folder / "history"])
    times = [[p.value for p in points] for k, points in history.items() if k.metric == "step_time"]
    assert times == [[1, 3, 5], [2, 4, 6]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_history_reads_a_run_that_an_editor_has_saved_again(folder, encoding):
    now, run = datetime(2026, 1, 1, tzinfo=timezone.utc), result(entry(step_time=1))
    append_run(folder, Report(format=REPORT_FORMAT, time=now, benchmarks=[run]))
    clean, (path,) = read_history([folder]), folder.glob("*.json")
    path.write_text(path.read_text(), encoding=encoding)
    assert read_history([folder]) == clean


def test_history_reads_pytest_benchmarks_runs(public_data, capsys):
    assert main(["history", str(public_data / "pytest-benchmark-runs")]) == 0
    assert "of 1 series changed, in 20 runs" in capsys.readouterr().out
