"""The variants that scripts/ranking.py ranks. The study writes `chosen.py` beside it."""

import os

import pytest
from chosen import AMOUNT, KIND
from plants import Plant


@pytest.mark.parametrize("variant", ["one", "slower", "two"])
@pytest.mark.parametrize("trial", range(int(os.environ["TRIALS"])))
@pytest.mark.recbench(model="dlrm", sharding="table_wise", versus="variant")
def test_variants(recbench, train_step, trial, variant):
    plant = Plant(KIND, AMOUNT if variant == "slower" else 0)
    recbench(plant.into(train_step), samples=256)
