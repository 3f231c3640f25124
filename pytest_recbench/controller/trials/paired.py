"""Against other code on the same machine, at the same time."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from pytest_recbench.controller.groups.failures import RanksError, without_asserted_values
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import MissingTestError
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.looks import beyond_a_limit
from pytest_recbench.controller.trials.measured import (
    LAUNCHES_BEYOND_A_LIMIT,
    MeasuredTrial,
    data_of,
)
from pytest_recbench.controller.trials.stored import run_alone
from pytest_recbench.controller.trials.trial import TrialOptions
from pytest_recbench.gate.combining import combine
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.stats.intervals import ALPHA
from pytest_recbench.gate.stats.stalls import StallFindings
from pytest_recbench.protocol.messages import Imports, ListImports
from pytest_recbench.records.baselines import Baseline
from pytest_recbench.records.metrics import KINDS


class _NoControlError(Exception):
    def __init__(self, reason: str | None) -> None:
        self.reason = reason
        """None when the control simply does not have this benchmark."""


class PairedTrial(MeasuredTrial):
    """Launches the control's version of the test beside ours, and takes it as the baseline.

    If the control lacks the test or fails in it, our side is measured alone.
    """

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        super().__init__(first, options)
        assert options.control is not None
        self.compared_with = options.control.compared_with
        self._control = options.control.side
        self._theirs: list[Launch] = []

    @contextlib.contextmanager
    def _blaming_control(self) -> Iterator[None]:
        try:
            yield
        except MissingTestError:
            raise _NoControlError(None) from None
        except RanksError as error:
            text = without_asserted_values(error.text)
            raise _NoControlError(f"{error.outcome} at {self.compared_with}: {text}") from None

    def blaming(self, launch: Launch) -> contextlib.AbstractContextManager[None]:
        theirs = launch.side is self._control
        return self._blaming_control() if theirs else contextlib.nullcontext()

    def _launch_theirs(self, *, count: bool) -> Launch:
        with self._blaming_control():
            if self._theirs:
                self._theirs.append(self._theirs[0].again(timed=self.times_in_place(count=count)))
            elif ready := self._control.launch(self.launches[0].side.test):
                self._theirs.append(Launch(self._control, ready))
            else:
                raise _NoControlError(None)
        return self._theirs[-1]

    def first_launches(self) -> list[Launch]:
        return [self.launches[0], *self._theirs[:1]]

    def latest_launches(self) -> list[Launch]:
        return [self.launches[-1], *self._theirs[-1:]]

    def _check_imports(self, ours: Imports) -> None:
        """Both sides running the same code would pass anything."""
        with self._blaming_control():
            theirs = imports_of(self._control)
        if misplaced := theirs.misplaced or ours.misplaced:
            raise _NoControlError(f"{self.compared_with} did not run its own code: {misplaced[0]}")
        same = (ours.files, ours.opened) == (theirs.files, theirs.opened)
        if theirs.shared:
            self.notes.append(
                f"both sides read {', '.join(theirs.shared[:3])} from the working tree, so a "
                "change there is not compared; reach it by a path relative to the test's file"
            )
        elif self.compared_with.kind == "revision" and same:
            self.notes.append(f"no imported file differs from {self.compared_with}")

    def comparison(self, alpha: float, since: int = 0) -> Comparison:
        theirs = combine(data_of(self._theirs[since:]), self.stalls(self._theirs))
        baseline = Baseline(theirs.entry, self._theirs[0].data.platform)
        comparison = self.compare(dict.fromkeys(KINDS, baseline), alpha, since)
        return replace(comparison, same_run=True, one_pair=len(self.launches) == 1)

    def reach(self, launch: Launch) -> int:
        if launch.side is not self._control:
            return super().reach(launch)
        # The control goes as far as our stalls are apart, or one that both have could seem new.
        ours, theirs = self.stalls(self.launches), self.stalls(self._theirs)
        periods = [pattern.period or 0 for pattern in ours.patterns]
        too_short = max(periods, default=0) > theirs.horizon
        return max(theirs.reach or 0, launch.steps_done + max(periods) if too_short else 0)

    def unstable_counters(self) -> dict[str, str]:
        theirs = combine(data_of(self._theirs), StallFindings()).unstable if self._theirs else {}
        at_control = {name: f"{seen} at {self.compared_with}" for name, seen in theirs.items()}
        return at_control | super().unstable_counters()

    def measure(self) -> Comparison:
        try:
            return super().measure()
        except _NoControlError as error:
            alone = self._measure_alone(error.reason)
            if self.failure is None:
                return alone
            self.notes.append(f"a further launch of {self.compared_with} gave no result")
            return self.failure
        finally:
            # Its teardown is no part of the test under way.
            with contextlib.suppress(RanksError):
                self._control.teardown()

    def _measure_alone(self, obstacle: str | None) -> Comparison:
        self._theirs.clear()
        latest = self.launches[-1]
        if latest.side.measuring:
            latest.data.turns.clear()
            self.spent += run_alone(latest, self, count=True)
        while (
            beyond_a_limit(self.compare({}, ALPHA)) and len(self.launches) < LAUNCHES_BEYOND_A_LIMIT
        ):
            self.spent += run_alone(self.launch_again(count=False), self, count=False)
        return replace(self.compare({}, ALPHA), obstacle=obstacle)


def imports_of(side: Side) -> Imports:
    ranks = side.ask(ListImports(), Imports)
    return Imports(
        files={name: digest for rank in ranks for name, digest in rank.files.items()},
        misplaced=[stray for rank in ranks for stray in rank.misplaced],
        opened={name: digest for rank in ranks for name, digest in rank.opened.items()},
        shared=sorted({name for rank in ranks for name in rank.shared}),
    )
