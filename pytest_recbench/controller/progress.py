"""Shows progress during long work, bypassing pytest's capture, and adds up time by activity."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal, get_args

import pytest

from pytest_recbench.units import plural, quantity

_REDRAW = 1.0
_LOG_INTERVAL = 30.0
_SAVE, _RESTORE, _CLEAR = "\x1b7", "\x1b8", "\x1b[K"
Activity = Literal["starting", "set-up", "counting", "warm-up", "measuring", "profiling"]


class Progress:
    """Shows a status: after the cursor on a terminal, or as a line every 30 seconds in a log."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._name = self._activity = ""
        self._started = self._shown = 0.0
        self._drawn = False
        self._expected = self._done = self._under_way = 0
        self._first_started = 0.0

    @property
    def _reporter(self) -> pytest.TerminalReporter | None:
        worker = hasattr(self._config, "workerinput")
        return None if worker else self._config.pluginmanager.get_plugin("terminalreporter")

    def expect(self, tests: int) -> None:
        """Set the amount of work in the run, in tests, for estimating the time left."""
        self._expected = tests

    def expect_another(self) -> None:
        """Add one test's worth of work, for a test that needs another run."""
        self._expected += 1

    def start(self, name: str, tests: int = 1, *, announced: bool = True) -> None:
        """Begin a piece of work that should take about as long as `tests` tests.

        `announced` means that pytest has just printed something, so the first status can wait.
        """
        self._name, self._activity = name, "setting up"
        self._started = time.monotonic()
        if announced:
            self._shown = self._started
        self._done, self._under_way = self._done + self._under_way, tests
        if not self._done:
            self._first_started = self._started

    def _time_left(self, now: float) -> str:
        """Estimate the time left from the mean so far. Empty before a test ends, or if overdue."""
        if not self._done:
            return ""
        pace = (self._started - self._first_started) / self._done
        current = max(0.0, pace * self._under_way - (now - self._started))
        left = current + pace * max(0, self._expected - self._done - self._under_way)
        if left < 1:
            return ""
        return f", about {left / 60:.0f} min left" if left > 90 else f", about {left:.0f} s left"

    def set(self, activity: str) -> None:
        self._activity = activity

    def tick(self) -> None:
        self.show(self._activity)

    def show(self, activity: str) -> None:
        now = time.monotonic()
        if now - self._shown < _REDRAW or (reporter := self._reporter) is None:
            return
        status = f"{activity}, {now - self._started:.0f} s{self._time_left(now)}"
        # It is a method in every pytest but 8.4.0, which made it a bool.
        on_terminal = reporter.isatty() if callable(reporter.isatty) else reporter.isatty
        if on_terminal:
            writer = self._config.get_terminal_writer()
            room = writer.fullwidth - writer.width_of_current_line - 1
            self._draw(f" {status}: {self._name}"[: max(0, room)])
            self._shown, self._drawn = now, True
        elif now - self._shown >= _LOG_INTERVAL:
            self.write_line(f"recbench: {self._name}: {status}")
            self._shown = now

    def clear(self) -> None:
        if self._drawn:
            self._draw("")
            self._drawn = False

    def write_line(self, line: str) -> None:
        self.clear()
        if reporter := self._reporter:
            with self.uncaptured():
                if self._config.get_terminal_writer().width_of_current_line:
                    reporter.write("\n")
                reporter.write(f"{line}\n", flush=True)

    def _draw(self, text: str) -> None:
        # Not through pytest's writer, which would count this towards the width of its line.
        with self.uncaptured():
            self._config.get_terminal_writer().flush()
            print(f"{_SAVE}{_CLEAR}{text}{_RESTORE}", end="", flush=True)

    @contextlib.contextmanager
    def uncaptured(self) -> Iterator[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            yield


class TimeBreakdown:
    """Seconds by activity, over all sides. Nested `charge_to` blocks count for the outermost."""

    def __init__(self) -> None:
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self.groups = 0
        """How many groups of ranks have been started."""
        self._is_charging = False

    def budget_clock(self) -> float:
        """Return a clock for budgets. It stops while groups start, since tests share those."""
        return time.monotonic() - self.seconds["starting"]

    @contextlib.contextmanager
    def charge_to(self, activity: Activity) -> Iterator[None]:
        if self._is_charging:
            yield
            return
        start, self._is_charging = time.monotonic(), True
        try:
            yield
        finally:
            self._is_charging = False
            self.seconds[activity] += time.monotonic() - start

    def __str__(self) -> str:
        parts = [f"{name} {quantity(spent, 's')}" for name, spent in self.seconds.items() if spent]
        return f"time in {plural(self.groups, 'group')} of ranks: {', '.join(parts)}"
