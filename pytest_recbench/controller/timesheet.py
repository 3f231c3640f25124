"""Where the time that a run spends with ranks goes."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

from pytest_recbench.units import plural, quantity

Activity = Literal["starting", "set-up", "counting", "warm-up", "measuring", "profiling"]


class Timesheet:
    """Seconds by activity, over all sides. Time within a booking belongs to the outermost one."""

    def __init__(self) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self.groups = 0
        """How many groups of ranks have been started."""
        self._booking = False

    def budget_clock(self) -> float:
        """Read the clock of the budget, which leaves out starting groups, as tests share those."""
        return time.monotonic() - self.seconds["starting"]

    @contextlib.contextmanager
    def booking(self, activity: Activity) -> Iterator[None]:
        if self._booking:
            yield
            return
        start, self._booking = time.monotonic(), True
        try:
            yield
        finally:
            self._booking = False
            self.seconds[activity] += time.monotonic() - start

    def __str__(self) -> str:
        parts = [f"{name} {quantity(spent, 's')}" for name, spent in self.seconds.items() if spent]
        return f"time in {plural(self.groups, 'group')} of ranks: {', '.join(parts)}"
