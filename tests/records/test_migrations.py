"""The files of earlier releases are read whole."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import TableSharding
from pytest_recbench.records.files import parse_file, read_file, write_file

RELEASED = Path(__file__).parents[1] / "released"
FILES = [
    path for path in sorted(RELEASED.glob("format-*/**/*.json")) if path.parent.name != "traces"
]


def format_1_baselines(plan):
    metrics = {"plan": {"value": 1, "unit": "tables", "tables": {"t": plan}}}
    return {
        "format": 1,
        "kind": "counters",
        "platform": {"device": "cpu", "world_size": 2},
        "benchmarks": {"a": {"method": 1, "metrics": metrics}},
    }


def holds(new, old):
    """Whether JSON data has all that other data has, and perhaps more."""
    if isinstance(old, dict):
        new = {**new, **new.get("retired", {})}
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@given(ranks=st.sets(st.integers(0, 40)), more_shards=st.integers(0, 9))
def test_any_plan_is_read_back_from_its_sentence(ranks, more_shards):
    shards = len(ranks) + more_shards
    table = TableSharding(sharding="row_wise", kernel="fused", ranks=sorted(ranks), shards=shards)
    file = parse_file(Path("f"), format_1_baselines(str(table)))
    assert file.benchmarks["a"].metrics["plan"].shardings == {"t": table}


@pytest.mark.parametrize("plan", ["???", 7, "row_wise, fused, ranks 0-99999999999"])
def test_a_damaged_plan_is_named(plan):
    with pytest.raises(RecbenchError, match="f is damaged"):
        parse_file(Path("f"), format_1_baselines(plan))


def without_renamed(data):
    if isinstance(data, list):
        return list(map(without_renamed, data))
    if not isinstance(data, dict):
        return data
    renamed = {"format", "instruments", "against", "activities", "settled"}
    renamed |= {key for key, value in data.items() if value is None}
    renamed |= {"tables"} if "unit" in data else set()
    renamed |= {"code"} if str(data.get("file")).endswith(".yaml") else set()
    return {key: without_renamed(value) for key, value in data.items() if key not in renamed}


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(RELEASED)))
def test_a_released_file_loses_nothing_on_its_way_to_todays_format(path, tmp_path):
    write_file(new := tmp_path / "new.json", read_file(path))
    assert holds(json.loads(new.read_text()), without_renamed(json.loads(path.read_text())))
    assert read_file(new) == read_file(path)


@pytest.mark.parametrize(
    ("name", "outdated"),
    [
        ("format-1/baselines/counters/cpu-x2.json", {"ops", "host_reads"}),
        (
            "format-1/baselines/timings/simulated-h100-cuda-x16-2hosts.json",
            {"peak_memory", "step_time", "throughput"},
        ),
        ("format-2/baselines/timings/cpu-x2-amd-epyc-2cores.json", set()),
    ],
)
def test_only_figures_whose_meaning_has_changed_are_outdated(name, outdated):
    entries = read_file(RELEASED / name).benchmarks.values()
    assert {n for entry in entries for n, one in entry.metrics.items() if one.outdated} == outdated


def test_a_gpus_host_reads_of_format_2_are_outdated(tmp_path):
    data = json.loads((RELEASED / "format-2/baselines/counters/cpu-x2.json").read_text())
    data["platform"]["device"] = "cuda"
    (path := tmp_path / "cuda-x2.json").write_text(json.dumps(data))
    entries = read_file(path).benchmarks.values()
    outdated = {name for entry in entries for name, one in entry.metrics.items() if one.outdated}
    assert outdated == {"host_reads"}


def test_an_activity_is_read_into_named_fields():
    (path,) = RELEASED.glob("format-1/baselines/timings/cpu-*.json")
    profile = read_file(path).benchmarks["test_released.py::test_collective"].profile
    assert (profile.breakdown[1].name, profile.breakdown[1].seconds) == ("all_to_all", 0.001228)


def test_an_old_simulated_baseline_opens_with_a_figure_that_its_test_recorded():
    path = RELEASED / "format-2/baselines/timings/simulated-h100-cuda-x16-2hosts.json"
    data = json.loads(path.read_text())
    ((test_id, entry),) = data["benchmarks"].items()
    entry["metrics"]["load"] = {
        "value": 2,
        "unit": "s",
        "recorded": {"better": "lower", "exact": False},
    }
    reading = parse_file(path, data).benchmarks[test_id].metrics["load"]
    assert (reading.value, reading.outdated) == (2, False)
