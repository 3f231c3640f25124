import pytest

from pytest_recbench.controller.groups.hosts import Devices, choose_devices
from pytest_recbench.errors import RecbenchError


@pytest.mark.parametrize(
    ("gpus", "cpus", "visible", "expected"),
    [
        (None, None, 4, Devices("cuda", 4)),
        (2, None, 4, Devices("cuda", 2)),
        (None, 3, 4, Devices("cpu", 3)),
        (None, None, 0, Devices("cpu", 2, limited=False)),
        (8, None, 0, Devices("cpu", 8, instead_of_gpus=True)),
    ],
)
def test_choosing_devices(gpus, cpus, visible, expected):
    assert (
        choose_devices(gpus=gpus, cpus=cpus, visible_gpus=lambda: visible, forbidden_by=None)
        == expected
    )


def test_too_few_gpus_is_an_error():
    with pytest.raises(RecbenchError, match="8 GPUs asked for, and only 4 visible"):
        choose_devices(gpus=8, cpus=None, visible_gpus=lambda: 4, forbidden_by=None)
