import io
import json
import subprocess
import sys

import pytest
from support.records import entry, result

from pytest_recbench.cli.main import main
from pytest_recbench.gate.results import Ending
from pytest_recbench.records.files import read_file, write_file
from pytest_recbench.records.results import REPORT_FORMAT, Report
from pytest_recbench.records.store import BaselineStore


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, time in (("fast", 0.01), ("slow", 0.03)):
        results = [
            result(entry(step_time=time, ops=7), test_id=f"test_a.py::test_{test}") for test in "xy"
        ]
        write_file(tmp_path / name, Report(format=REPORT_FORMAT, benchmarks=results))
    return tmp_path


def test_compare_exits_with_one_on_a_regression(capsys):
    assert main(["compare", "fast", "slow"]) == 1
    assert "regressed: step_time 10.0 ms → 30.0 ms, +200%" in capsys.readouterr().out
    assert main(["compare", "slow", "fast"]) == 0
    assert main(["compare", "fast", "slow", "--tolerance", "500%"]) == 0


def test_compare_takes_baseline_folders_on_either_side():
    assert main(["accept", "fast"]) == main(["accept", "slow", "--baselines", "later"]) == 0
    assert main(["compare", "baselines", "slow"]) == main(["compare", "baselines", "later"]) == 1
    assert main(["compare", "baselines", "fast"]) == 0


def test_compare_does_not_pass_when_nothing_was_compared(folder, capsys):
    write_file(folder / "other", Report(format=REPORT_FORMAT, benchmarks=[result(entry(ops=1))]))
    assert main(["compare", "fast", "other"]) == 2
    assert "nothing in other could be compared" in capsys.readouterr().err


def test_accept_selects_as_pytest_does(folder):
    assert main(["accept", "fast", "-k", "test_a and not test_X"]) == 0
    files = BaselineStore(folder / "baselines").load().values()
    assert [list(file.benchmarks) for file in files] == [["test_a.py::test_y"]] * 2


def test_accept_leaves_out_a_test_that_ended_in_an_error(folder):
    broken = result(entry(ops=1), ending=Ending("failed", "OSError", complete=False))
    write_file(folder / "broken", Report(format=REPORT_FORMAT, benchmarks=[broken]))
    assert main(["accept", "broken"]) == 1
    assert not (folder / "baselines").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["show", "missing"], "cannot read missing"),
        (["show", "."], "holds no baselines"),
        (["accept", "fast", "-k", "nothing"], "no benchmark matching 'nothing'"),
        (["accept", "fast", "-k", "a and"], "-k 'a and'"),
        (["accept", "fast", "-k", ""], "is empty"),
        (["compare", "fast", "slow", "--tolerance", "5"], "write a percentage"),
    ],
)
def test_bad_input_is_one_line_and_status_two(args, message, capsys):
    assert main(args) == 2
    assert message in capsys.readouterr().err


def test_show_prints_reports_and_baselines_and_keeps_ids_as_text(folder, capsys):
    hostile = result(entry(step_time=0.5), test_id="t.py::test[\x1b[2J]")
    write_file(folder / "report", Report(format=REPORT_FORMAT, benchmarks=[hostile]))
    main(["accept", "report"])
    for args in (["show", "report"], ["show"]):
        capsys.readouterr()
        assert main(args) == 0
        out = capsys.readouterr().out
        assert "500 ms" in out
        assert r"test[\x1b[2J]" in out


def test_no_command_imports_torch():
    script = (
        "import sys; from pytest_recbench.cli.main import main\n"
        "codes = [main(a.split()) for a in ('accept fast', 'show', 'compare fast slow')]\n"
        "assert codes == [0, 0, 1] and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0


def rewrite(path, **fields):
    write_file(path, read_file(path).model_copy(update=fields))


def test_compare_names_what_an_unfinished_run_lacks(folder, capsys):
    rewrite(folder / "slow", finished=False, benchmarks=read_file(folder / "fast").benchmarks[:1])
    assert main(["compare", "fast", "slow"]) == 1
    assert "not checked: test_a.py::test_y" in capsys.readouterr().out


def test_compare_names_a_benchmark_that_crashed(folder, capsys):
    first = read_file(folder / "fast").benchmarks[:1]
    rewrite(folder / "slow", failed_otherwise=["test_a.py::test_y"], benchmarks=first)
    assert main(["compare", "fast", "slow"]) == 1
    assert "failed without a verdict: test_a.py::test_y" in capsys.readouterr().out


def test_compare_holds_a_skip_against_a_run(folder, capsys):
    first, skip = read_file(folder / "fast").benchmarks[:1], {"test_a.py::test_y": "not today"}
    rewrite(folder / "slow", no_result=skip, benchmarks=first)
    assert main(["compare", "fast", "slow"]) == 1
    assert "test_y: it was skipped: not today" in capsys.readouterr().out


def test_compare_takes_allowances():
    assert main(["compare", "fast", "slow", "--recbench-allow", "test_* step_time +250%"]) == 0
    assert main(["compare", "fast", "slow", "--recbench-allow", "test_* step_time +150%"]) == 1


def test_output_that_a_terminal_cannot_encode_is_printed_all_the_same(monkeypatch):
    output = io.TextIOWrapper(io.BytesIO(), encoding="latin-1", write_through=True)
    monkeypatch.setattr(sys, "stdout", output)
    assert main(["compare", "slow", "fast"]) == 0
    assert b"improved: step_time 30.0 ms" in output.buffer.getvalue()


def test_a_crash_is_not_taken_for_a_regression(monkeypatch):
    monkeypatch.setattr("pytest_recbench.cli.compare.read_source", lambda path: 1 / 0)
    assert main(["compare", "fast", "slow"]) == 3


def test_accept_in_a_subfolder_finds_the_projects_baselines(folder, monkeypatch, capsys):
    (folder / "test_a.py").touch()
    (folder / "sub").mkdir()
    monkeypatch.chdir(folder / "sub")
    assert main(["accept", "../fast"]) == 0
    assert f"baselines: {folder / 'baselines'}" in capsys.readouterr().out
    assert list((folder / "sub").iterdir()) == []


def test_accept_takes_one_test_by_its_id(folder):
    assert main(["accept", "fast", "--test", "test_a.py::test_x"]) == 0
    files = BaselineStore(folder / "baselines").load().values()
    assert {test_id for file in files for test_id in file.benchmarks} == {"test_a.py::test_x"}


def test_accept_writes_each_file_once_however_many_benchmarks_there_are(monkeypatch):
    written = []
    monkeypatch.setattr(
        "pytest_recbench.records.store.write_file", lambda p, *a, **k: written.append(p)
    )
    main(["accept", "fast"])
    assert len(written) == len(set(written)) == 2


def test_a_report_of_format_1_keeps_its_tolerance(folder):
    data = json.loads((folder / "slow").read_text()) | {"format": 1}
    for old in data["benchmarks"]:
        del old["tolerance"]
        old["instruments"], old["metrics"]["step_time"]["tolerance"] = 2, 5.0
    (folder / "slow").write_text(json.dumps(data))
    assert read_file(folder / "slow").benchmarks[0].tolerance == {"step_time": 5.0}
