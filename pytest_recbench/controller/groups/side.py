"""`Side`: one version of the code under test, and the group of ranks that runs it."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.group import RankGroup
from pytest_recbench.controller.groups.starter import GroupStarter, Test, check_collected
from pytest_recbench.controller.progress import Activity, TimeBreakdown
from pytest_recbench.launcher.local import LauncherError
from pytest_recbench.launcher.process import EXIT_GRACE, describe_exit
from pytest_recbench.protocol.channel import decode, encode
from pytest_recbench.protocol.measuring import (
    Abandon,
    Count,
    FindSlowLine,
    Finish,
    NeedsSandbox,
    Ready,
    Record,
    Relay,
    Relayed,
    TakeProfile,
    TakeTrace,
)
from pytest_recbench.protocol.messages import (
    Collected,
    Imports,
    ListImports,
    Message,
    PhaseDone,
    Proceed,
    Settle,
    Setup,
)
from pytest_recbench.protocol.software import code_differences
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.records.platform import DEVICE_TYPES

_Reply = TypeVar("_Reply", bound=Message)
_SETTLE_TIMEOUT = 10.0
_SUPERVISOR_GRACE = 3 * EXIT_GRACE
"""A command's supervisor bounds its own waits, and then needs time to end the command."""
_ACTIVITIES: dict[type[Message], Activity] = {
    **dict.fromkeys([Setup, Proceed, Abandon, Finish, ListImports], "set-up"),
    **dict.fromkeys([TakeProfile, TakeTrace, FindSlowLine, Record], "profiling"),
    Count: "counting",
}
"""The activity that each command's time is charged to. The default is "measuring"."""


class Side:
    """One version of the code under test: the candidate, or a reference.

    It has one group of ranks at a time, and takes it through a test: `get_ready`, `begin`, `call`,
    any number of `ask`s, `finish` and `teardown`. The group is kept for the next test unless this
    one failed, or changed the process's global state.
    """

    def __init__(self, starter: GroupStarter, time_breakdown: TimeBreakdown) -> None:
        self.time_breakdown = time_breakdown
        self.remarks: list[str] = []
        """Problems that occurred while no test was running."""
        self.longest_wait = 0.0
        """The longest wait for a reply so far, in seconds."""
        self._starter = starter
        self._group: RankGroup | None = None
        self._exiting_group: RankGroup | None = None
        """The previous group, from when it is told to exit until it is known to have."""
        self._collections: list[Collected] = []
        self._test: Test | None = None
        self._has_run: list[str] = []
        """The tests that the group has begun, in order."""
        self._in_test = False
        self._measuring = False
        self._tainted = False
        """Whether the group must be stopped after this test."""
        self._fit_to_time = True
        """False once CUPTI or leftover memory would distort the group's timings."""

    @property
    def test(self) -> Test:
        assert self._test is not None
        return self._test

    @property
    def measuring(self) -> bool:
        """Whether the ranks are inside `recbench(step)`."""
        return self._measuring and self._alive

    @property
    def _alive(self) -> bool:
        return self._group is not None and self._group.alive

    def collect(self, test: Test) -> Collected:
        """Start a group for the test unless the current one will do. Return rank 0's collection."""
        if not self._can_run(test):
            self.dismiss()
            self._tainted, self._fit_to_time = False, True
            self._has_run = []
            self.time_breakdown.groups += 1
            with self._handling_errors(), self.time_breakdown.charge_to("starting"):
                self._group, self._collections = self._starter.start(
                    test, self._await_previous_group
                )
        self._test = test
        return self._collections[0]

    def _await_previous_group(self) -> bool:
        """Wait for the previous group to exit, and return whether there was one."""
        was_there = self._exiting_group is not None
        self._await_exit()
        return was_there

    def tests_before(self, test: Test) -> tuple[str, ...]:
        """Return the tests that the ranks will have run when they get to this one."""
        return tuple(self._has_run) if self._can_run(test) else ()

    def dismiss(self) -> None:
        """Tell the group to exit, and do not wait for it."""
        if self._group and self._group.alive:
            self._group.dismiss()
            self._exiting_group = self._group
        self._group = None
        self._in_test = self._measuring = False

    def _await_exit(self) -> dict[int, int | None]:
        group, self._exiting_group = self._exiting_group, None
        with self.time_breakdown.charge_to("starting"):
            unclean = group.await_exit() if group else {}
        self.remarks += group.losses if group else []
        return unclean

    def get_ready(self, test: Test) -> None:
        """Start or reuse a group for the test, and check that every rank has collected it."""
        self.collect(test)
        self._check_code()
        try:
            check_collected(self._collections, test.id)
        except RanksError as error:
            error.side = self
            raise

    def begin(self) -> None:
        """Set up the test's fixtures on every rank."""
        self._in_test = True
        self._has_run.append(self.test.id)
        self.ask(Setup(id=self.test.id, next_id=self.test.next_id), PhaseDone)

    def call(self) -> list[Ready]:
        """Run the body up to `recbench(step)`, and return each rank's `Ready`.

        The list is empty if the body ended without that call. A test that turns out to need a
        sandbox is launched again in one.
        """
        replies = self.ask(Proceed(), Message)
        if isinstance(replies[0], NeedsSandbox):
            self.abandon()
            self.rest()
            return self.launch(self.test.running_a_program(is_command=replies[0].command))
        if any(isinstance(reply, PhaseDone) and reply.recorded for reply in replies):
            raise self.failure(
                "recbench.record adds to a benchmark, and this test measures no step"
            )
        ready = [reply for reply in replies if isinstance(reply, Ready)]
        self._measuring = bool(ready)
        self._check_code()
        return ready

    def launch(self, test: Test) -> list[Ready]:
        """Run the test from its set-up to `recbench(step)`, and return what `call` does."""
        self.get_ready(test)
        self.begin()
        return self.call()

    def finish(self, measurement: Measurement) -> list[dict[str, Reading]]:
        """Let `recbench(step)` return and the body end. Return what each rank has recorded."""
        self._measuring = False
        done = self.ask(Finish(measurement=measurement), PhaseDone)
        self._check_code()
        return [rank.recorded for rank in done]

    def abandon(self) -> None:
        """Leave `recbench(step)` without a result. The ranks clean up as after a skip."""
        self._measuring = False
        self.ask(Abandon(), PhaseDone)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend the ranks and their children, so that they do not compete with another side."""
        group = self._group
        assert group is not None
        with self._handling_errors():
            group.pause(True)
        try:
            yield
        finally:
            with self._handling_errors():
                group.pause(False)

    def teardown(self) -> None:
        """Tear down the test, and stop the group unless it can be reused."""
        try:
            self._end_test()
        finally:
            if self._tainted:
                self.stop()

    def _end_test(self) -> None:
        in_test, self._in_test = self._in_test, False
        if not (in_test and self._alive):
            return
        if self._measuring:
            self.kill()
            return
        # Cleaning up for another test costs a full garbage collection, so the last test skips it.
        last = self._tainted or self.test.last
        times_next = self.test.timed and self._fit_to_time and not last
        done = self.ask(Proceed(skip_call=True, last=last, times_next=times_next), PhaseDone)
        self._tainted = last or not (_ranks_are_reusable(done) and self._finish_collectives())

    def rest(self) -> None:
        """End the test and the processes, which frees their devices."""
        if self.measuring:
            self.abandon()
        self._tainted = True
        self.teardown()

    def ask(self, command: Message, expected: type[_Reply], extra_time: float = 0) -> list[_Reply]:
        """Send a command to every rank, and return their replies in rank order.

        `extra_time` is added to the test's timeout. Raise `RanksError` if a rank fails, or if a
        reply is not of the `expected` type.
        """
        assert self._group is not None
        # A profiler attaches CUPTI, which cannot safely be detached and slows every later launch.
        counts_kernels = isinstance(command, Count) and command.kernels
        if counts_kernels or isinstance(command, TakeProfile | TakeTrace):
            self._fit_to_time &= not DEVICE_TYPES[self.test.device].accelerator
        with (
            self._handling_errors(),
            self.time_breakdown.charge_to(_ACTIVITIES.get(type(command), "measuring")),
        ):
            timeout = self.test.timeout + extra_time
            if self.test.sandbox.command:
                if self._measuring:
                    command = Relay(command=encode(command), timeout=timeout)
                timeout += _SUPERVISOR_GRACE
            self._group.broadcast(command)
            asked = time.monotonic()
            replies = self._group.gather(timeout)
            self.longest_wait = max(self.longest_wait, time.monotonic() - asked)
            if isinstance(replies[0], Relayed):
                replies = list(map(decode, replies[0].replies))
            if isinstance(replies[0], PhaseDone):
                self._group.exited()
        typed = [reply for reply in replies if isinstance(reply, expected)]
        if len(typed) < len(replies):
            self.kill()
            raise self.failure(
                "the step ended the test: it must return to recbench(...), and a loop over "
                "recbench.iterate(...) must not be left early",
            )
        if self._measuring and self._group.debugged:
            self.kill()
            raise self.failure("not measured: a debugger stopped within the step")
        return typed

    def stop(self) -> dict[int, int | None]:
        """Stop the group, and return the exit codes of the ranks that did not exit cleanly."""
        self._await_exit()
        self.dismiss()
        return self._await_exit()

    def kill(self) -> None:
        for group in filter(None, (self._exiting_group, self._group)):
            group.kill()
        self._exiting_group = None
        self.stop()

    def _can_run(self, test: Test) -> bool:
        """Return whether the current group can run the test. Kill it if a rank has died."""
        group = self._group
        if not (group and group.alive and group.shape == (test.device, test.world_size)):
            return False
        try:
            faults = [f"rank {r} {describe_exit(code)}" for r, code in group.exited().items()]
        except LauncherError as error:
            faults = [str(error)]
        if faults:
            latest = self._has_run[-1] if self._has_run else self.test.id
            self.remarks.append(f"after {latest} had ended, {faults[0]}")
            self.kill()
        has_file = test.file in group.job.files or group.job.list_paths is not None
        started_alike = (group.job.world, group.job.sandbox) == (test.world, test.sandbox)
        is_unused = not self._has_run if test.fresh else test.id not in self._has_run
        is_fit = self._fit_to_time or not test.timed
        return not faults and has_file and started_alike and is_unused and is_fit

    def _finish_collectives(self) -> bool:
        """Have the ranks finish their pending collectives, and return whether they did."""
        assert self._group is not None
        try:
            self._group.broadcast(Settle())
            replies = self._group.gather(_SETTLE_TIMEOUT)
        except (RanksError, LauncherError):
            return False
        self._fit_to_time &= not any(
            isinstance(one, Settle) and one.needs_fresh_process for one in replies
        )
        return True

    def _check_code(self) -> None:
        """Fail if a remote rank has imported project files that differ from the controller's.

        This is repeated during a test, which can import more at any time.
        """
        assert self._group is not None
        placement, job = self._group.placement, self._group.job
        if not placement.remote or job.revision:
            return
        ranks = self.ask(ListImports(), Imports)
        seen = [(placement.host_of(rank).name, found.files) for rank, found in enumerate(ranks)]
        if differences := code_differences(Path(job.project), seen):
            self.kill()
            raise self.failure(differences)

    def failure(self, text: str) -> RanksError:
        """Return an error, attributed to this side, for the caller to raise."""
        error = RanksError("failed", text)
        error.side = self
        return error

    @contextlib.contextmanager
    def _handling_errors(self) -> Iterator[None]:
        """Attribute errors to this side, and kill or taint the group as they require."""
        try:
            yield
        except RanksError as error:
            error.side = self
            self._measuring = False
            if self._test and self._test.sandbox.command:
                error.text = error.text.removeprefix("rank 0: ")  # That is the supervisor.
            if error.loop_steps and error.loop_steps >= (self.test.loop_steps or math.inf):
                error.loop_steps = None  # A retry would be no shorter than this launch.
            # A failed rank may have left an unmatched collective, or a broken device.
            self._tainted |= error.outcome not in ("skipped", "unsupported")
            if self._group:
                with contextlib.suppress(LauncherError):
                    self._group.exited()
            raise
        except LauncherError as error:
            self.kill()
            raise self.failure(str(error)) from None
        except BaseException:
            self.kill()  # interrupted, perhaps with a reply still to come
            raise


def _ranks_are_reusable(done: list[PhaseDone]) -> bool:
    """Return whether all ranks are reusable, and agree on each process group's collective count.

    If the counts differ, an unmatched message would reach the next test.
    """
    counts = defaultdict(set)
    for phase in done:
        for group, count in phase.collectives_issued.items():
            counts[group].add(count)
    return all(phase.reusable for phase in done) and all(len(c) == 1 for c in counts.values())
