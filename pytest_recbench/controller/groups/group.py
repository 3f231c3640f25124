"""Sending commands to a group of ranks in lockstep, and gathering their replies.

Every wait has a timeout, and notices a rank's death.
"""

import contextlib
import itertools
import math
import secrets
import selectors
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn, Protocol

from pytest_recbench import redaction
from pytest_recbench.controller.groups.failures import RanksError, explain, is_fault, main_thread
from pytest_recbench.controller.groups.hosts import Placement
from pytest_recbench.launcher.local import REPLY_TIMEOUT, LauncherError
from pytest_recbench.launcher.process import EXIT_GRACE
from pytest_recbench.protocol.channel import BadMessageError, Channel, ChannelError
from pytest_recbench.protocol.environment import free_port, rank_environment
from pytest_recbench.protocol.launching import Job, Spawn, Status
from pytest_recbench.protocol.messages import (
    Credentials,
    Exited,
    Importing,
    Listening,
    Message,
    PhaseDone,
    Prompt,
    Stop,
    Typed,
)

FAULT_GRACE = 1.5
"""How long the peers of a failed rank get to report too, before they are stopped."""
_DEBUGGER_GRACE = 60.0
_POLL_INTERVAL = 0.5
_MESSAGE_TIMEOUT = 30.0
STOP_GRACE = EXIT_GRACE + 5.0
_group_numbers = itertools.count()


class Observer(Protocol):
    """Receives a group's output, phase reports and debugger prompts while the controller waits."""

    def output(self, rank: int, stream: str, text: str) -> None: ...
    def phase_done(self, rank: int, phase: PhaseDone) -> None: ...
    def tick(self) -> None: ...
    def prompt(self, rank: int, text: str) -> str | None:
        """Show a rank's debugger prompt, and return the line typed. None denies it the terminal."""


class PendingReplies:
    """The replies to one command as they come in, and the ranks that died instead."""

    def __init__(
        self,
        channels: Sequence[Channel],
        observer: Observer,
        timeout: float,
        import_timeout: Callable[[str], float] | None = None,
    ) -> None:
        self.replies: dict[int, Message] = {}
        self.dead: list[int] = []
        self.died_first = True
        """Whether no rank had reported an error when the first death was seen."""
        self.debugged: int | None = None
        """The rank whose debugger last got a line from the user."""
        self._channels = channels
        self._observer = observer
        self._import_timeout = import_timeout
        self._importing: dict[int, str] = {}
        self._timeouts = dict.fromkeys(range(len(channels)), timeout)
        self._last_heard = dict.fromkeys(self._timeouts, time.monotonic())
        self._fault_seen = math.inf

    @property
    def busy(self) -> list[int]:
        return [
            rank for rank in self._last_heard if rank not in self.replies and rank not in self.dead
        ]

    @property
    def timeout(self) -> float:
        """The timeout of the rank that is most likely at fault."""
        return self._timeouts[self._rank_at_fault()]

    @property
    def importing(self) -> str | None:
        """The test file that the rank most likely at fault was importing, if any."""
        return self._importing.get(self._rank_at_fault())

    def _rank_at_fault(self) -> int:
        """Return the first rank that died, or else that failed, or else the most overdue one."""
        failed = [rank for rank, reply in self.replies.items() if is_fault(reply)]
        return [*self.dead, *failed, *sorted(self.busy, key=self._deadline), 0][0]

    def _deadline(self, rank: int) -> float:
        return self._last_heard[rank] + self._timeouts[rank]

    def _time_left(self) -> float:
        if not (busy := self.busy):
            return 0.0
        grace = _DEBUGGER_GRACE if self.debugged in busy else FAULT_GRACE
        return min(self._fault_seen + grace, *map(self._deadline, busy)) - time.monotonic()

    def wait(self, exited: Callable[[], Iterable[int]]) -> None:
        """Read replies until every rank has answered or died, or time is up.

        `exited` returns the ranks whose processes have ended.
        """
        with selectors.PollSelector() as waiting:
            for rank, channel in enumerate(self._channels):
                waiting.register(channel, selectors.EVENT_READ, rank)
            while (left := self._time_left()) > 0:
                ready = waiting.select(min(left, _POLL_INTERVAL))
                for key, _ in ready:
                    if not self._read(key.data):
                        waiting.unregister(key.fileobj)
                if not ready:
                    # A dead rank's channel stays open for as long as a child of it lives.
                    for rank in exited():
                        self._note_death(rank)
                self._observer.tick()

    def _read(self, rank: int) -> bool:
        """Handle one message from the rank, and return whether its reply is still to come."""
        try:
            message = self._channels[rank].receive(_MESSAGE_TIMEOUT)
        except BadMessageError as error:
            text = f"its answer could not be read: {error}"
            message = PhaseDone(outcome="failed", summary=text.partition("\n")[0], text=text)
        except ChannelError:
            self._note_death(rank)
            return False
        if isinstance(message, Credentials):
            redaction.learn(message.values)
            return True
        if isinstance(message, Importing):
            self._importing[rank], self._last_heard[rank] = message.file, time.monotonic()
            if self._import_timeout:
                self._timeouts[rank] = self._import_timeout(message.file)
            return True
        if isinstance(message, Prompt):
            self._answer(rank, message)
            return True
        self.replies[rank] = message
        if isinstance(message, PhaseDone):
            self._observer.phase_done(rank, message)
        if is_fault(message):
            self._fault_seen = min(self._fault_seen, time.monotonic())
        else:
            self._importing.pop(rank, None)
        return False

    def _note_death(self, rank: int) -> None:
        if rank in self.dead:
            return
        now = time.monotonic()
        if not self.dead:
            # A death can be seen up to one poll later than the errors that it causes.
            self.died_first = now < self._fault_seen + 2 * _POLL_INTERVAL
        self.dead.append(rank)
        self._fault_seen = min(self._fault_seen, now)

    def _answer(self, rank: int, prompt: Prompt) -> None:
        line = self._observer.prompt(rank, prompt.text)
        with contextlib.suppress(ChannelError):  # the next read reports the death
            self._channels[rank].send(Typed(line=line))
        if line is not None:
            self.debugged, now = rank, time.monotonic()
            self._last_heard = dict.fromkeys(self._last_heard, now)
            self._fault_seen = max(self._fault_seen, now)


class RankGroup:
    """The processes of one process group, from their fork until `await_exit` or `kill`.

    The controller `broadcast`s a command and `gather`s one reply from each rank. A death, a
    timeout or replies of different kinds end the group, with an error that names the first cause.
    """

    def __init__(self, placement: Placement, job: Job, observer: Observer) -> None:
        self.placement = placement
        self.job = job
        self.shape = (placement.runtime.device, placement.world_size)
        self.alive = True
        self.debugged = False
        """Whether a debugger was open during the last `gather`."""
        self.losses: list[str] = []
        """Errors about files that the ranks wrote, and that could not be kept."""
        self._observer = observer
        self._number = next(_group_numbers)
        self._channels: list[Channel] = []
        self._exits: dict[int, int] = {}
        try:
            self._spawn()
        except BaseException:
            self.kill()
            raise

    def _spawn(self) -> None:
        hosts, runtime = self.placement.hosts, self.placement.runtime
        for host in hosts:
            host.prepare(runtime)
        size, address = self.placement.world_size, hosts[0].address
        run_id = f"recbench-{secrets.token_hex(6)}"
        store = (address, 0) if len(hosts) > 1 else None
        port = 0 if store else free_port(address)
        for rank in range(size):
            variables = rank_environment(rank, size, len(hosts), (address, port), run_id)
            spawn = Spawn(
                group=self._number,
                run_id=run_id,
                rank=rank,
                world_size=size,
                device=runtime.device,
                environment={} if self.job.sandbox.command else variables,
                job=self.job,
                store=store,
            )
            channel = self.placement.host_of(rank).spawn(runtime, spawn)
            channel.peer = f"rank {rank} of group {self._number}"
            self._channels.append(channel)
            if store and rank == 0:
                (listening,) = self.gather(REPLY_TIMEOUT)
                assert isinstance(listening, Listening)
                store, port = (address, listening.store_port), listening.master_port

    def broadcast(self, message: Message) -> None:
        for channel in self._channels:
            with contextlib.suppress(ChannelError):  # `gather` reports the death
                channel.send(message)

    def gather(
        self, timeout: float, import_timeout: Callable[[str], float] | None = None
    ) -> list[Message]:
        """Return one reply from each rank, all of the same type, or raise `RanksError`.

        The group survives the error only if every rank ended the same phase.
        """
        pending = PendingReplies(self._channels, self._observer, timeout, import_timeout)
        replies = pending.replies
        try:
            pending.wait(self.exited)
            kinds = {type(reply) for reply in replies.values()}
            if pending.busy or pending.dead or len(kinds) > 1 or Exited in kinds:
                self._abort(pending)
        except BaseException as error:
            try:
                if not isinstance(error, RanksError | LauncherError | KeyboardInterrupt):
                    self._show_stacks(pending.busy)  # another plugin's timeout, most likely
            finally:
                self.kill()
            raise
        self.debugged = pending.debugged is not None
        skipped = any(isinstance(r, PhaseDone) and r.outcome == "skipped" for r in replies.values())
        if skipped or any(map(is_fault, replies.values())):
            raise explain(replies, {}, {}, timeout).while_importing(pending.importing)
        return [replies[rank] for rank in range(len(self._channels))]

    def _abort(self, pending: PendingReplies) -> NoReturn:
        """Collect the stacks of busy ranks, end the group, and raise the error that explains it."""
        busy, dead = pending.busy, pending.dead
        self._wait_until(lambda: self._exits.keys() >= set(dead), 1.0)
        status = self._poll(stacks=busy)
        exits = {rank: self._exits.get(rank) for rank in [*dead, *self._exits]}
        stacks = {rank: status.ranks[rank].stack for rank in busy if rank not in exits}
        self._record_status(
            self.placement.ask_all(lambda host: host.kill(self._number, [*busy, *dead]))
        )
        # The ranks that can still listen get a moment to run their fixtures' finalizers.
        self.dismiss()
        self.await_exit(FAULT_GRACE)
        error = explain(
            pending.replies, exits, stacks, pending.timeout, died_first=pending.died_first
        )
        raise error.while_importing(pending.importing)

    def _show_stacks(self, ranks: list[int]) -> None:
        with contextlib.suppress(LauncherError):
            for rank, process in self._poll(stacks=ranks).ranks.items():
                if process.stack:
                    self._observer.output(rank, "stack", main_thread(process.stack))

    def exited(self) -> dict[int, int]:
        """Return the exit codes so far, by rank, and pass new output to the observer."""
        if self.alive:
            self._poll()
        return self._exits

    def pause(self, paused: bool) -> None:
        if self.alive:
            self._record_status(
                self.placement.ask_all(lambda host: host.pause(self._number, paused))
            )

    def dismiss(self) -> None:
        """Ask the ranks to exit. `await_exit` or `kill` must follow."""
        self.broadcast(Stop())

    def await_exit(self, grace: float = STOP_GRACE) -> dict[int, int | None]:
        """Wait for the ranks to exit, and kill those that take longer than `grace` seconds.

        Return the exit codes of the ranks that did not exit cleanly, with None for those killed.
        """
        try:
            with contextlib.suppress(LauncherError):
                self._wait_until(lambda: len(self._exits) == len(self._channels), grace)
            codes = {rank: self._exits.get(rank) for rank in range(len(self._channels))}
            return {rank: code for rank, code in codes.items() if code != 0}
        finally:
            self.kill()

    def kill(self) -> None:
        if not self.alive:
            return
        self.alive = False
        with contextlib.suppress(LauncherError):
            self._record_status(self.placement.ask_all(lambda host: host.kill(self._number)))
        for channel in self._channels:
            channel.close()

    def _wait_until(self, done: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while not done() and time.monotonic() < deadline:
            time.sleep(0.02)
            self._poll()

    def _poll(self, stacks: Sequence[int] = ()) -> Status:
        return self._record_status(
            self.placement.ask_all(lambda host: host.poll(self._number, stacks))
        )

    def _record_status(self, status: Status) -> Status:
        """Record a status's exit codes and losses, and pass its output to the observer."""
        self.losses += status.losses
        for rank, process in status.ranks.items():
            if process.exit_code is not None:
                self._exits[rank] = process.exit_code
            for stream, text in (("stdout", process.stdout), ("stderr", process.stderr)):
                if text:
                    self._observer.output(rank, stream, text)
        return status
