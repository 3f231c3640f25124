"""What a test can leave behind in its rank, to the harm of the next one."""

import contextlib
import gc
import signal
import threading
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from pytest_recbench._compat import distributed
from pytest_recbench.rank.world import World

_POINT_TO_POINT = ("send", "recv", "recv_anysource")


class LeakedState:
    """Tells whether a rank is still clean enough to run another test.

    One is made when the rank starts. `RankPlugin` takes `global_state` before the first test and
    compares it after each. The controller compares `collectives_issued` between ranks, to find
    collectives that only some of them made.
    """

    def __init__(self, world: World) -> None:
        self.sent_point_to_point = False
        """No counter tells whether such a message was received."""
        self._world = world
        self._watch_point_to_point()

    def _watch_point_to_point(self) -> None:
        patches = contextlib.ExitStack()

        def watcher(name: str) -> Any:
            def first_use(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
                self.sent_point_to_point = True
                patches.close()  # at once, so that the watchers are in no measurement
                return getattr(group, name)(*args, **kwargs)

            return first_use

        for name in _POINT_TO_POINT:
            patches.enter_context(mock.patch.object(dist.ProcessGroup, name, watcher(name)))

    def global_state(self) -> tuple[object, ...]:
        return (
            dist.is_initialized() and dist.group.WORLD is self._world.group,
            len(distributed.live_groups()),
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.is_grad_enabled(),
            torch.is_anomaly_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            getattr(torch.backends.cuda.matmul, "fp32_precision", None),
            gc.isenabled(),
            threading.active_count(),
            signal.getitimer(signal.ITIMER_REAL)[0] > 0,
        )

    def collectives_issued(self) -> dict[str, int]:
        counts = {"groups made": distributed.groups_made()}
        for group, name in distributed.live_groups().items():
            # Ranks that were split into several groups know each by the same name.
            members = hash(distributed.members_of(group))
            if (issued := distributed.collectives_issued(group)) is not None:
                counts[f"{name} {members}"] = issued
        return counts
