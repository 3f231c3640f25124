"""The benchmark that the study gates. The study writes `chosen.py` beside it."""

import os

import pytest
from chosen import AMOUNT, KIND
from plants import Plant


@pytest.mark.parametrize("trial", range(int(os.environ["TRIALS"])))
@pytest.mark.recbench(model=os.environ["MODEL"], sharding="table_wise")
def test_step(recbench, train_step, trial):
    recbench(Plant(KIND, AMOUNT).into(train_step), samples=256)
