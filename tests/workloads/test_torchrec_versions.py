"""What differs in TorchRec 1.6. `make oldest` runs these, and the workloads, on the real one."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torchrec.distributed.planner import Topology, storage_reservations

from pytest_recbench.settings.groups import Planner
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec import planning, training

GIB = 2**30


@pytest.mark.parametrize(
    ("device", "reserved", "left"), [("cuda", 30, 50), ("cuda", 90, 0), ("cpu", 30, 0)]
)
def test_bytes_are_reserved_without_the_class_that_came_later(monkeypatch, device, reserved, left):
    monkeypatch.delattr(storage_reservations, "FixedAbsoluteStorageReservation", raising=False)
    topology = Topology(world_size=2, compute_device=device, hbm_cap=80 * GIB)
    reservation = planning._reservation(Planner(reserved_bytes=reserved * GIB), topology)
    after = reservation.reserve(topology, 8, torch.nn.Identity(), [])
    assert [one.storage.hbm for one in after.devices] == [left * GIB] * 2


def test_metrics_may_come_as_a_plain_dictionary(monkeypatch):
    module = mock.Mock(**{"compute.return_value": {"ne": 0.5}})
    monkeypatch.setattr(training, "generate_metric_module", lambda **_: module)
    world = SimpleNamespace(size=1, rank=0, group=None, device=SimpleNamespace(torch="cpu"))
    metrics = training.LoopMetrics(Settings(metrics=["ne"]), world)
    metrics.update(torch.zeros(1), torch.zeros(1))
    assert metrics.latest == {"ne": 0.5}
