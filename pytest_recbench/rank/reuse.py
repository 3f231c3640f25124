"""What a test can leave behind in its rank, to the harm of the next one.

What a rank's earlier tests have left to the next one, which a fresh process would not have.
"""

import contextlib
import gc
import signal
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pytest_recbench._compat import distributed
from pytest_recbench.rank import host
from pytest_recbench.rank.world import World

_POINT_TO_POINT = ("send", "recv", "recv_anysource")
_MOST_ON_HOST = 128 * 2**20
"""A long suite leaves about half of this in allocators, lazy imports and the profiler."""
_MOST_ON_DEVICE = 2**20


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


@dataclass(frozen=True, eq=False)
class _FixtureCost:
    seconds: float
    memory: int


class Leftovers:
    """Follows the memory that outlasts tests, and what the fixtures that outlast them have cost.

    A test is charged with the wider fixtures that it uses, whichever test has set them up. Other
    leftovers may be a cache that it profits from, or a burden, and nothing says which.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._fixtures: dict[str, _FixtureCost] = {}
        self._idle = 0
        self._set_up_anew: list[_FixtureCost] = []

    def note_idle(self) -> None:
        world = self._world
        self._idle = world.idle_memory if world.device.uses_host_memory else self._memory()

    def end_test(self) -> None:
        self._set_up_anew.clear()

    def _memory(self) -> int:
        """In the memory that `peak_memory` is about. Libraries' code is accounted for apart."""
        if not self._world.device.uses_host_memory:
            return self._world.device.allocated_memory()
        host.release_memory()
        return host.resident_memory() - self._world.code_since_idle()

    @contextlib.contextmanager
    def setting_up(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        """Around the set-up of a fixture that outlasts the test."""
        held, start = self._memory(), time.monotonic()
        yield
        cost = _FixtureCost(time.monotonic() - start, self._memory() - held)
        self._fixtures[fixture.argname] = cost
        self._set_up_anew.append(cost)
        fixture.addfinalizer(lambda: self._fixtures.pop(fixture.argname, None))

    def _used_by(self, item: pytest.Item) -> list[_FixtureCost]:
        names: Collection[str] = getattr(item, "fixturenames", ())
        return [cost for name, cost in self._fixtures.items() if name in names]

    def fixture_time(self, item: pytest.Item) -> float:
        """What it took to set up those of the test's fixtures that an earlier test has left."""
        return sum(cost.seconds for cost in self._used_by(item) if cost not in self._set_up_anew)

    def clear_away(self) -> None:
        """Let go of what libraries keep, which would count towards the next test's peak."""
        # What a fixture holds on a GPU may be a graph that uses a workspace.
        if not any(cost.memory > 0 for cost in self._fixtures.values()):
            self._world.device.free_workspaces()

    def memory(self, item: pytest.Item | None) -> int:
        """The bytes that the rank holds beyond what this test's fixtures account for."""
        own = sum(cost.memory for cost in self._used_by(item)) if item else 0
        return max(0, self._memory() - self._idle - own)

    def are_too_many_for(self, item: pytest.Item | None) -> bool:
        most = _MOST_ON_HOST if self._world.device.uses_host_memory else _MOST_ON_DEVICE
        return self.memory(item) > most
