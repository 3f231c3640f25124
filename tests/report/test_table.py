"""The terminal's tables, at the widths that people have."""

import pytest
from support.records import entry, result

from pytest_recbench.records.measurement import TimingDetail, Transfer
from pytest_recbench.report.table import render

TIMING = TimingDetail(
    steps=9,
    turns=9,
    p50=0.03,
    p90=0.0339,
    p99=0.04,
    warmup_steps=2,
    warmup_time=0.1,
    ranks=[],
)
FIGURES = {"step_time": 0.03, "cpu_time": 0.026, "peak_memory": 367 * 2**20, "ops": 9}


def suite(*, compared, case="sparsenn-data_parallel"):
    def one(name, metrics, **observations):
        new = entry(**FIGURES, **metrics)
        old = new if compared else entry(ops=9)
        return result(new, old, test_id=f"a.py::{name}", timing=TIMING, **observations)

    return [
        one(f"test_train[{case}]", {"throughput": 17_100}),
        one("test_train[dlrm-auto]", {"throughput": 17_100}),
        one("test_reduce[4MiB]", {"bus_bandwidth": 1e9}, transfer=Transfer(bytes=1, bus_factor=1)),
    ]


def lines(results, width):
    return [line.text for line in render(results, width)]


def headings(results, width):
    return [line.split() for line in lines(results, width) if line.startswith("benchmark")]


def test_each_kind_of_benchmark_has_its_own_columns():
    steps, collectives = headings(suite(compared=False), 200)
    assert "busbw" in collectives
    assert "busbw" not in steps
    assert "throughput" not in collectives


@pytest.mark.parametrize("compared", [False, True])
@pytest.mark.parametrize("case", ["sparsenn-data_parallel", "x" * 70])
def test_eighty_columns_keep_the_main_figures(compared, case):
    results = suite(compared=compared, case=case)
    main = {"change", "interval"} if compared else {"p90", "throughput"}
    assert {"step", "memory", "verdict", *main} <= set(headings(results, 80)[0])
    assert max(map(len, lines(results, 80))) <= 80
    assert case in "".join(lines(results, 80))


def test_a_wide_terminal_has_whole_names():
    assert lines(suite(compared=True), 200)[2].startswith("test_train[dlrm-auto]  ")
