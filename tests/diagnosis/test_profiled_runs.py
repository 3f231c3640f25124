"""On real ranks, from the baseline's profile to the failure and the files."""

import csv
import gzip
import json

import pytest

from pytest_recbench.cli.main import main

CAUSE = "an extra all_reduce (+1 call) at test_it.py:12: dist.all_reduce(loss)  # <b>"

REAL = """
import pytest, torch, torch.distributed as dist
from virtual_time import clock
kept = []

@pytest.mark.recbench(sharding="table_wise", rows=100, batch_size=4, over_layers=[8], budget=0.6)
def test_dlrm(recbench, train_step, clock):
    def step():
        clock.spend(0.01)
        loss = train_step()
        with recbench.phase("<logging>"):
            {extra}
    recbench(step)
"""


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    project.write("test_it.py", REAL.format(extra="pass"))
    return project.run("--recbench-update", "--recbench-history=history")


@pytest.fixture(scope="module")
def regressed(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    project.write("test_it.py", REAL.format(extra="dist.all_reduce(loss)  # <b>"))
    forms = ["html=r.html", "markdown=r.md", "csv=r.csv", "history=history", "profile=profiles"]
    return project.run(*(f"--recbench-{form}" for form in forms))


@pytest.fixture
def profile(regressed):
    return regressed.results["test_dlrm"]["profile"]


@pytest.fixture
def folder(regressed):
    (folder,) = regressed.project.path.glob("profiles/test_dlrm-*")
    return folder


@pytest.fixture
def events(folder):
    return json.loads(gzip.decompress((folder / "merged.trace.json.gz").read_bytes()))[
        "traceEvents"
    ]


def test_the_baseline_of_counters_holds_no_profile(recorded):
    assert recorded.status == 0
    files = recorded.project.baselines()
    stored = {name.split("/")[-2]: json.loads(text) for name, text in files.items()}
    assert "profile" not in stored["counters"]["benchmarks"]["test_it.py::test_dlrm"]


def test_the_failure_names_the_cause_and_its_line(regressed):
    assert f"why: {CAUSE}" in regressed.messages["test_dlrm"]


def test_the_profilers_own_log_is_not_shown(regressed):
    assert "profiler_start" not in regressed.text


def test_the_phases_add_up_to_the_step(profile):
    for rank in profile["ranks"]:
        assert len(rank["phases"]) == 8, "TorchRec's six, the test's own, and the rest"
        assert sum(rank["phases"].values()) == pytest.approx(sum(rank["spent"].values()), abs=1e-5)


def test_a_layer_is_found_in_the_forward_and_the_backward_pass(profile):
    layers = {(a["phase"], a["name"].rpartition("over_arch.")[2]) for a in profile["breakdown"]}
    assert {("dense forward", "model.1"), ("backward", "model.1")} <= layers


def test_the_page_gives_the_cause_escaped(regressed):
    assert "dist.all_reduce(loss)  # &lt;b&gt;" in regressed.project.read("r.html")


def test_the_page_charts_the_history(regressed):
    assert "History of the step time" in regressed.project.read("r.html")


def test_the_markdown_gives_the_cause(regressed):
    assert CAUSE in regressed.project.read("r.md")


def test_the_csv_gives_the_counter_and_its_baseline(regressed):
    assert "collective_calls,calls,7.0,6.0" in regressed.project.read("r.csv")


def test_the_history_command_finds_the_step(project, regressed, capsys):
    project.continue_from(regressed)
    assert main(["history", "history"]) == 0
    assert "stepped +16.7% at no commit" in capsys.readouterr().out


def test_the_merged_trace_has_the_steps_of_each_rank(events):
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    steps = [names[e["pid"]] for e in events if e["name"] == "recbench::step"]
    assert steps == ["rank 0"] * 4 + ["rank 1"] * 4


def test_python_frames_and_labels_are_on_separate_tracks(events):
    python, labels = (
        {e["tid"] for e in events if e.get("cat") == kind}
        for kind in ("python_function", "user_annotation")
    )
    assert python
    assert python.isdisjoint(labels)


def test_folded_stacks_lead_from_the_test_to_its_operators(folder):
    stacks = [line.rpartition(" ") for line in (folder / "rank1.folded").read_text().splitlines()]
    assert any("test_it.py" in stack and "aten::addmm" in stack for stack, _, _ in stacks)
    assert all(time.isdecimal() for _, _, time in stacks)


def test_memory_is_recorded_over_time(folder):
    memory = list(csv.DictReader((folder / "rank0.memory.csv").read_text().splitlines()))
    assert len({row["bytes"] for row in memory}) > 10


def test_the_report_command_reads_the_folder(folder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["report", str(folder)]) == 0
    assert "output distribution" in capsys.readouterr().out
