"""The controller's handle on another host's worker."""

import contextlib
import queue
import secrets
from collections.abc import Sequence
from typing import TypeVar

from pytest_recbench.launcher.handle import (
    KILL_TIMEOUT,
    REPLY_TIMEOUT,
    START_TIMEOUT,
    LauncherError,
)
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.handshake import HANDSHAKE_TIMEOUT, SILENCE
from pytest_recbench.protocol.host_messages import Done, Failed, Goodbye, Join, Prepare, Start
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Runtime, Spawn, Status
from pytest_recbench.protocol.messages import Message

_Reply = TypeVar("_Reply", bound=Message)


class RemoteHost:
    """A `Host` behind a connection to its agent. A lost one is replaced when it joins again."""

    def __init__(self, channel: Channel, join: Join, controller_address: str) -> None:
        self.join = join
        self.name = f"host {join.name} ({join.address})"
        self.address = join.address
        self.controller_address = controller_address
        """The controller's, as this host reaches it."""
        self._channel = channel
        channel.peer = self.name
        self._ticket = ""
        self._attached: queue.SimpleQueue[Channel] = queue.SimpleQueue()

    @property
    def connected(self) -> bool:
        return not self._channel.hung_up()

    def attach(self, ticket: str, channel: Channel) -> bool:
        """From the listener's threads. Returns whether this host was waiting for it."""
        if ours := bool(ticket) and ticket == self._ticket:
            self._attached.put(channel)
        return ours

    def prepare(self, runtime: Runtime) -> None:
        with contextlib.suppress(ChannelError):  # `spawn` reports the loss
            self._channel.send(Prepare(runtime=runtime))

    def spawn(self, runtime: Runtime, spawn: Spawn) -> Channel:
        self._ticket, self._attached = secrets.token_hex(16), queue.SimpleQueue()
        start = Start(runtime=runtime, spawn=spawn, address=self.address, ticket=self._ticket)
        self._ask(start, Done, START_TIMEOUT + REPLY_TIMEOUT)
        try:
            return self._attached.get(timeout=HANDSHAKE_TIMEOUT)
        except queue.Empty:
            raise self._lost(f"rank {spawn.rank} did not connect") from None

    def poll(self, group: int, stacks: Sequence[int] = ()) -> Status:
        return self._ask(Poll(group=group, stacks=list(stacks)), Status, SILENCE)

    def pause(self, group: int, paused: bool) -> Status:
        return self._ask(Pause(group=group, paused=paused), Status, SILENCE)

    def kill(self, group: int, ranks: list[int] | None = None) -> Status:
        return self._ask(Kill(group=group, ranks=ranks), Status, KILL_TIMEOUT + SILENCE)

    def dismiss(self) -> None:
        with contextlib.suppress(ChannelError):
            self._channel.send(Goodbye(), timeout=1)
        self._channel.close()

    def _ask(self, request: Message, expected: type[_Reply], timeout: float) -> _Reply:
        try:
            self._channel.send(request, timeout=SILENCE)
            reply = self._channel.receive(timeout)
        except ChannelError as error:
            raise self._lost(str(error)) from None
        except BaseException:
            # Interrupted: the late reply would pass for the next one. The worker joins again.
            self._channel.close()
            raise
        if isinstance(reply, Failed):
            raise LauncherError(f"{self.name}: {reply.text}")
        if not isinstance(reply, expected):
            raise self._lost(f"it answered with {type(reply).__name__}")
        return reply

    def _lost(self, how: str) -> LauncherError:
        self._channel.close()
        return LauncherError(
            f"{self.name} was lost: {how}. See the output of torchrun or of the job there. Later "
            "tests use the host again if its worker comes back."
        )
