import pytest
import torch
from parity import SMALL
from torchrec.modules.mc_modules import MCHManagedCollisionModule

pytestmark = SMALL
settings = pytest.mark.recbench
EMPTY = torch.iinfo(torch.int64).max


def rows_by_id(model):
    """Of this rank's part of the first table."""
    inner = (one for module in model.modules() for one in torch.nn.Module.modules(module))
    mapper = next(one for one in inner if isinstance(one, MCHManagedCollisionModule))
    pairs = zip(mapper._mch_sorted_raw_ids, mapper._mch_remapped_ids_mapping, strict=True)
    return {int(raw): int(row) for raw, row in pairs if raw != EMPTY}


@settings(zch="sorted", model=["dlrm", "sequential"], pipeline=["plain", "sparse_dist"])
def test_ids_are_remapped_and_evicted(recbench, sharded_model, train_step):
    train_step()
    first = rows_by_id(sharded_model)
    for _ in range(3):
        assert train_step().isfinite()
    last = rows_by_id(sharded_model)
    assert max(last) >= 50 > max(last.values())
    assert len(set(last.values())) == len(last)
    assert {first[gone] for gone in first.keys() - last.keys()} & set(last.values())
    if recbench.settings.pipeline.name == "sparse_dist":
        assert train_step.pipeline._pipelined_modules


@settings(
    zch=[{"name": "sorted", "eviction": name, "interval": 2} for name in ("lfu", "distance_lfu")],
    model="sparsenn",
    weighted_tables=1,
)
def test_rows_are_given_out_at_the_interval(recbench, sharded_model, train_step):
    train_step()
    assert not rows_by_id(sharded_model)
    train_step()
    assert rows_by_id(sharded_model)
    recbench(train_step)


@settings(zch={"name": "sorted", "interval": 1000})
def test_long_interval(recbench, train_step):
    recbench(train_step)


@settings(zch="sorted", pipeline="eval")
def test_eval(train_step):
    pass


@settings(zch="hashed")
def test_hashed(train_step):
    pass


def test_the_cpus_hash_cannot_insert(recbench):
    identities, _ = torch.ops.fbgemm.create_zch_buffer(8, long_type=True)
    with pytest.raises(RuntimeError, match="readonly"):
        torch.ops.fbgemm.zero_collision_hash(torch.arange(3), identities, 4)


@settings(zch="sorted", optimizer="rowwise_adagrad")
def test_rowwise_state(train_step):
    pass


@settings(tables={"a": {"zch": "sorted"}, "b": {}})
def test_half_a_collection(train_step):
    pass


@settings(zch="sorted")
def test_serving(infer_step):
    pass
