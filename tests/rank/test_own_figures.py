import math

import pytest
import torch

from pytest_recbench.errors import RecbenchError
from pytest_recbench.rank.state import OwnFigures


def test_a_figure_that_is_recorded_often_is_its_mean():
    figures = OwnFigures()
    for value in (1, 2.0, torch.tensor(6)):
        figures.add("hits", value, "higher", "", False)
    assert figures.take()["hits"].value == 3


@pytest.mark.parametrize(
    ("name", "value", "better", "message"),
    [
        ("hit rate", 1, "higher", "needs a name such as"),
        ("step_time", 1, "higher", "too like the built-in metric step_time"),
        ("hits", math.nan, "higher", "one finite number"),
        ("hits", -1, "higher", "at least 0"),
        ("hits", "1", "higher", "one finite number"),
        ("hits", torch.ones(2), "higher", "one finite number"),
        ("hits", 1, "more", 'better is "higher" or "lower"'),
    ],
)
def test_a_figure_that_cannot_be_gated_is_refused(name, value, better, message):
    with pytest.raises(RecbenchError, match=message):
        OwnFigures().add(name, value, better, "", False)
