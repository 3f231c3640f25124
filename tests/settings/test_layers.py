import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.layers import (
    combinations,
    merge,
    override,
    parse_assignments,
    parse_layer,
)
from pytest_recbench.settings.vocabulary import Settings, SettingsUsage, complete


def layer(**values):
    return parse_layer(values, "here")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rows=100_000", {"rows": 100_000}),
        (" rows = 1e6 ", {"rows": 1_000_000}),
        ("sharding=ROW_WISE", {"sharding": "row_wise"}),
        ("sharding='row-wise'", {"sharding": "row_wise"}),
        ("gate=[ops, flops]", {"gate": ("ops", "flops")}),
        ("gate=ops", {"gate": ("ops",)}),
        ("tolerance={ops: 0%, step_time: 2.5 %}", {"tolerance": {"ops": 0, "step_time": 0.025}}),
    ],
)
def test_assignments_are_read_as_people_type_them(line, expected):
    assert parse_assignments([line], "here") == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"shardng": "auto"}, "unknown setting 'shardng': did you mean 'sharding'"),
        ({"model": "dlmr"}, "did you mean 'dlrm'"),
        ({"tolerance": 5}, "write a percentage"),
        ({"tolerance": "0.05"}, "write a percentage"),
        ({"tolerance": {"steptime": "5%"}}, "did you mean 'step_time'"),
        ({"rows": 0}, "greater than 0"),
        ({"rows": 1.5}, "fractional part"),
        ({"rows": True}, "expected a number"),
        ({"budget": "nan"}, "finite"),
        ({"rows": []}, "needs 1 to"),
        ({"model": ["dlrm", "DLRM"]}, "repeats a value"),
    ],
)
def test_bad_values_name_the_place_and_the_fix(values, message):
    with pytest.raises(RecbenchError, match=f"^here: .*{message}"):
        layer(**values)


@given(st.sampled_from(list(Settings.model_fields)), st.text("[]{}:,'\"%-_.&*!e015 ops\n"))
def test_any_text_is_a_value_or_a_clear_error(name, text):
    with contextlib.suppress(RecbenchError):
        assert list(parse_assignments([f"{name}={text}"], "here")) == [name]


@given(st.lists(st.integers(1, 10**12), min_size=1, max_size=6, unique=True))
def test_a_typed_sweep_equals_the_markers(rows):
    assert parse_assignments([f"rows={rows}"], "here") == layer(rows=rows)


def test_ids_survive_reordering_and_added_values():
    ids = combinations(layer(batch_size=[64], model=["dlrm"], rows=5))
    more = combinations(layer(model=["deepfm", "dlrm"], batch_size=[32, 64]))
    assert ids == {"dlrm-batch_size:64": {"model": "dlrm", "batch_size": 64}}
    assert ids.items() < more.items()


def test_a_huge_sweep_is_refused_with_its_size():
    with pytest.raises(RecbenchError, match="1,000,000 tests"):
        combinations(layer(rows=range(1, 1001), tables=range(1, 1001)))


def test_tolerances_merge_by_metric():
    merged = merge([layer(tolerance="9%"), layer(tolerance={"ops": "2%", "cpu_time": "3%"})])
    assert {"step_time": 0.09, "ops": 0.02, "cpu_time": 0.03}.items() < merged["tolerance"].items()


def test_overriding_a_swept_setting_keeps_it_in_the_id():
    merged = override(layer(model=["dlrm", "deepfm"], rows=5), layer(model="sparsenn", rows=7))
    assert list(combinations(merged)) == ["sparsenn"]
    assert merged["rows"] == 7


def test_defaults_fit_the_device():
    cpu, cuda = complete({"tables": 3}, "cpu"), complete({"tables": 3}, "cuda")
    assert cuda.batch_size > cpu.batch_size
    assert cuda.tables == cpu.tables == 3


def test_only_workload_settings_that_were_read_count_as_used():
    usage = SettingsUsage(complete({"rows": 5, "tables": 2}, "cpu"))
    assert (usage.view.rows, usage.view.timeout) == (5, 300)
    assert usage.used() == {"rows": 5}
