"""Refusing what cannot fit, before the kernel kills a rank for it."""

import os
from collections.abc import Mapping

from pytest_recbench.errors import RecbenchError
from pytest_recbench.memory import total_memory
from pytest_recbench.rank.world import World
from pytest_recbench.units import quantity


def check_fits(needs: Mapping[str, float], world: World, fix: str, spillable: float = 0.0) -> None:
    """Raise if `needs`, in bytes by purpose, exceed this rank's memory.

    `spillable` is further bytes that may live in the host's memory in place of the device's. `fix`
    is the advice that ends the message.
    """
    if not world.refuses_oversized_work:
        return
    in_host = total_memory() / int(os.environ["LOCAL_WORLD_SIZE"])
    in_device = world.device.total_memory()
    if in_device is not None and sum(needs.values()) <= in_device:
        room, where = in_device + in_host, "its GPU and its share of the host's memory"
    elif in_device is not None:
        room, where, spillable = in_device, "its GPU", 0.0
    else:
        room, where = in_host, "its share of the host's memory"
    needs = {**needs, "tables outside the GPU": spillable}
    if (needed := sum(needs.values())) > room:
        parts = ", ".join(f"{what} {quantity(size, 'B')}" for what, size in needs.items() if size)
        raise RecbenchError(
            f"the workload cannot fit: each rank needs at least {quantity(needed, 'B')} "
            f"({parts}), and has {quantity(room, 'B')} in {where}. {fix}."
        )
