import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from pytest_recbench.settings.values import Budget, Limits

read = TypeAdapter(Limits).validate_python


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("step_time", "50ms", 0.05),
        ("step_time", " 1.5 s", 1.5),
        ("phase:forward pass", "200µs", 2e-4),
        ("peak_memory", "70GiB", 70 * 2**30),
        ("peak_memory", "70GB", 70e9),
        ("throughput", "10k", 1e4),
        ("throughput", "1.2M/s", 1.2e6),
        ("host_reads", 0, 0),
        ("hit_rate", 0.9, 0.9),
    ],
)
def test_a_limit_is_read_in_its_metrics_unit(name, text, value):
    assert read({name: text}) == {name: pytest.approx(value)}


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"step_time": 50}, 'like "50ms"'),
        ({"step_time": "5%"}, 'like "50ms"'),
        ({"peak_memory": "50ms"}, 'like "70GiB"'),
        ({"step_tim": "50ms"}, "did you mean 'step_time'"),
        ({"plan": 1}, "no size to limit"),
        ("50ms", "name the metric"),
    ],
)
def test_a_doubtful_limit_is_refused(limits, message):
    with pytest.raises(ValidationError, match=message):
        read(limits)


@given(st.text("0123456789._e-+ kKMGiBms", max_size=8) | st.floats() | st.booleans())
def test_a_limit_is_finite_and_not_negative_or_else_refused(text):
    for name in ("step_time", "peak_memory", "throughput"):
        try:
            limit = read({name: text})[name]
        except ValidationError as error:
            assert f"write the limit of {name}" in str(error)  # noqa: PT017
        else:
            assert 0 <= limit < float("inf")


@pytest.mark.parametrize("budget", ["50ms", "2 s", {"step_time": "50ms"}])
def test_a_budget_that_looks_like_a_limit_points_to_limits(budget):
    with pytest.raises(ValidationError, match="limits="):
        TypeAdapter(Budget).validate_python(budget)
