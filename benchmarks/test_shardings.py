"""Which sharding suits a model whose lookups are mostly in one table?"""

import pytest

TABLES = {
    "history": {"rows": 100_000, "pooling_factor": 2000},
    "user": {"pooling_factor": 1},
    "item": {"pooling_factor": 1},
    "country": {"rows": 256, "pooling_factor": 1},
}


@pytest.mark.recbench(
    tables=TABLES,
    sharding=["table_wise", "row_wise", "data_parallel"],
    versus="sharding",
)
def test_one_busy_table(recbench, train_step):
    recbench(train_step)
