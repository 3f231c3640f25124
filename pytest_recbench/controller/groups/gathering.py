"""One bounded wait for every rank's next message."""

import contextlib
import math
import selectors
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from pytest_recbench import redaction
from pytest_recbench.controller.groups.failures import is_fault
from pytest_recbench.protocol.channel import BadMessageError, Channel, ChannelError
from pytest_recbench.protocol.messages import (
    Credentials,
    Importing,
    Message,
    PhaseDone,
    Prompt,
    Typed,
)

FAULT_GRACE = 1.5
"""How long the peers of a failed rank get to report too, before they are stopped."""
_DEBUGGER_GRACE = 60.0
_POLL_INTERVAL = 0.5
_MESSAGE_TIME = 30.0


class Observer(Protocol):
    def output(self, rank: int, stream: str, text: str) -> None: ...
    def phase_done(self, rank: int, phase: PhaseDone) -> None: ...
    def tick(self) -> None: ...
    def prompt(self, rank: int, text: str) -> str | None:
        """What the user types to this rank's debugger; None if it may not have the terminal."""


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
        self._channels = channels
        self._observer = observer
        self._import_timeout = import_timeout
        self._importing: dict[int, str] = {}
        self._timeouts = dict.fromkeys(range(len(channels)), timeout)
        self._heard = dict.fromkeys(self._timeouts, time.monotonic())
        self._fault_seen = math.inf

    @property
    def busy(self) -> list[int]:
        return [rank for rank in self._heard if rank not in self.replies and rank not in self.dead]

    @property
    def timeout(self) -> float:
        """Of the rank that is the most overdue."""
        return self._timeouts[self._suspect()]

    @property
    def importing(self) -> str | None:
        return self._importing.get(self._suspect())

    def _suspect(self) -> int:
        failed = [rank for rank, reply in self.replies.items() if is_fault(reply)]
        return [*self.dead, *failed, *sorted(self.busy, key=self._deadline), 0][0]

    def _deadline(self, rank: int) -> float:
        return self._heard[rank] + self._timeouts[rank]

    def _time_left(self) -> float:
        if not (busy := self.busy):
            return 0.0
        grace = _DEBUGGER_GRACE if self.debugged in busy else FAULT_GRACE
        return min(self._fault_seen + grace, *map(self._deadline, busy)) - time.monotonic()

    def wait(self, exited: Callable[[], Iterable[int]]) -> None:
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
        """Returns whether the rank's reply is still to come."""
        try:
            message = self._channels[rank].receive(_MESSAGE_TIME)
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
            self._importing[rank], self._heard[rank] = message.file, time.monotonic()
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
            self._heard = dict.fromkeys(self._heard, now)
            self._fault_seen = max(self._fault_seen, now)
