"""Tracking the state and memory that tests leave in a rank, to decide whether it can be reused."""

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
_MAX_HOST_BYTES = 128 * 2**20
"""The limit on residual memory.

A long suite leaves about half of this in allocators, lazy imports and the profiler.
"""
_MAX_DEVICE_BYTES = 2**20


class LeakedState:
    """Tells whether a rank is still clean enough to run another test.

    One is made when the rank starts. `RankPlugin` takes `global_state` before the first test and
    compares it after each. The controller compares `collectives_issued` between ranks, to find
    collectives that only some of them made.
    """

    def __init__(self, world: World) -> None:
        self.sent_point_to_point = False
        """Whether a test has used send or recv. No counter shows whether the message arrived."""
        self._world = world
        self._watch_point_to_point()

    def _watch_point_to_point(self) -> None:
        patches = contextlib.ExitStack()

        def watcher(name: str) -> Any:
            def first_use(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
                self.sent_point_to_point = True
                patches.close()  # Unpatch at once, so that the wrappers are never timed.
                return getattr(group, name)(*args, **kwargs)

            return first_use

        for name in _POINT_TO_POINT:
            patches.enter_context(mock.patch.object(dist.ProcessGroup, name, watcher(name)))

    def global_state(self) -> tuple[object, ...]:
        """Return a snapshot of the process-wide state that a test might change."""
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
        """Return each live process group's count of collectives, and the number of groups made."""
        counts = {"groups made": distributed.groups_made()}
        for group, name in distributed.live_groups().items():
            # The subgroups of one split share a name, so the key includes the members.
            members = hash(distributed.members_of(group))
            if (issued := distributed.collectives_issued(group)) is not None:
                counts[f"{name} {members}"] = issued
        return counts


@dataclass(frozen=True, eq=False)
class _FixtureCost:
    seconds: float
    memory: int


class Leftovers:
    """Tracks the memory that outlives tests, and the cost of fixtures with a wider scope.

    A test is charged with the wider-scoped fixtures that it uses, whichever test set them up. Other
    residual memory may be a cache that helps it or a burden that slows it, and we cannot tell
    which.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._fixtures: dict[str, _FixtureCost] = {}
        self._idle = 0
        self._set_up_by_this_test: list[_FixtureCost] = []

    def note_idle(self) -> None:
        world = self._world
        self._idle = world.idle_memory if world.device.uses_host_memory else self._memory()

    def end_test(self) -> None:
        self._set_up_by_this_test.clear()

    def _memory(self) -> int:
        """Return the bytes in use on the GPU, or on CPU the resident set less library code."""
        if not self._world.device.uses_host_memory:
            return self._world.device.allocated_memory()
        host.release_memory()
        return host.resident_memory() - self._world.code_since_idle()

    @contextlib.contextmanager
    def setting_up(self, fixture: pytest.FixtureDef[Any]) -> Iterator[None]:
        """Record the time and memory that setting up a wider-scoped fixture takes."""
        held, start = self._memory(), time.monotonic()
        yield
        cost = _FixtureCost(time.monotonic() - start, self._memory() - held)
        self._fixtures[fixture.argname] = cost
        self._set_up_by_this_test.append(cost)
        fixture.addfinalizer(lambda: self._fixtures.pop(fixture.argname, None))

    def _used_by(self, item: pytest.Item) -> list[_FixtureCost]:
        names: Collection[str] = getattr(item, "fixturenames", ())
        return [cost for name, cost in self._fixtures.items() if name in names]

    def fixture_time(self, item: pytest.Item) -> float:
        """Return the set-up time of the fixtures that this test reuses from earlier tests."""
        return sum(
            cost.seconds for cost in self._used_by(item) if cost not in self._set_up_by_this_test
        )

    def clear_away(self) -> None:
        """Free the libraries' cached workspaces, which would count towards the next test's peak."""
        # A fixture that holds GPU memory may hold a CUDA graph that uses a workspace.
        if not any(cost.memory > 0 for cost in self._fixtures.values()):
            self._world.device.free_workspaces()

    def memory(self, item: pytest.Item | None) -> int:
        """Return the bytes in use beyond the idle level and this test's own fixtures."""
        own = sum(cost.memory for cost in self._used_by(item)) if item else 0
        return max(0, self._memory() - self._idle - own)

    def exceed_limit_for(self, item: pytest.Item | None) -> bool:
        """Return whether so much residual memory is held that this test needs a fresh process."""
        most = _MAX_HOST_BYTES if self._world.device.uses_host_memory else _MAX_DEVICE_BYTES
        return self.memory(item) > most
