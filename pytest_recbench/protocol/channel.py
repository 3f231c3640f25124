"""Typed messages over a socket: a length, the class name, and JSON. Nothing is pickled."""

import logging
import select
import socket
import struct
import time
from collections.abc import Sequence

from pydantic import ValidationError

from pytest_recbench.protocol.messages import MESSAGE_TYPES, Message
from pytest_recbench.redaction import redact

MAX_MESSAGE = 2**31
_HEADER = struct.Struct("!I")
_HUNG_UP = select.POLLHUP | select.POLLRDHUP


_LONGEST_LOG_LINE = 600
_SCANNED = 4 * _LONGEST_LOG_LINE

LOG = logging.Logger("pytest_recbench.protocol")
"""Every message sent or received. It is outside logging's tree, so no test's capture sees it."""


def _log(direction: str, peer: str, message: Message) -> None:
    # Fields that may hold a secret are declared with `repr=False`.
    if LOG.handlers:
        LOG.debug(
            "%s %s: %.*s", direction, peer, _LONGEST_LOG_LINE, redact(repr(message)[:_SCANNED])
        )


class ChannelError(Exception):
    """The other end has gone, has stalled, or does not speak the protocol."""


class BadMessageError(ChannelError):
    """The other end is alive, and has sent what cannot be read."""


def encode(message: Message) -> str:
    return f"{type(message).__name__} {message.model_dump_json()}"


def decode(text: str | bytes) -> Message:
    name, _, body = (text.encode() if isinstance(text, str) else text).partition(b" ")
    if name not in MESSAGE_TYPES:
        raise BadMessageError(f"unknown message {name[:40]!r}")
    try:
        return MESSAGE_TYPES[name].model_validate_json(body)
    except ValidationError as error:
        raise BadMessageError(str(error)) from None


class Channel:
    """One end of a connection between two of our processes."""

    def __init__(self, sock: socket.socket, peer: str = "a peer") -> None:
        self.peer = peer
        """What the log calls the other end."""
        self._socket = sock
        self.received_fds: list[int] = []

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_local(self) -> bool:
        return self._socket.family == socket.AF_UNIX

    def close(self) -> None:
        self._socket.close()

    def hung_up(self) -> bool:
        """Reads nothing, so any thread may ask."""
        try:
            poller = select.poll()
            poller.register(self._socket, _HUNG_UP)
        except ValueError:  # closed at this end
            return True
        return bool(poller.poll(0))

    def send(self, message: Message, fds: Sequence[int] = (), timeout: float | None = 60.0) -> None:
        body = encode(message).encode()
        _log("to", self.peer, message)
        frame = _HEADER.pack(len(body)) + body
        try:
            self._socket.settimeout(timeout)
            sent = socket.send_fds(self._socket, [frame], fds) if fds else 0
            if sent < len(frame):
                self._socket.sendall(frame[sent:])
        except OSError as error:
            raise ChannelError(str(error)) from None

    def receive(self, timeout: float | None, limit: int = MAX_MESSAGE) -> Message:
        """Only a supervised process may wait with no timeout: its controller ends the wait."""
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            (size,) = _HEADER.unpack(self._read(_HEADER.size, deadline))
            if size > limit:
                raise BadMessageError(f"a message of {size:,} bytes is over the limit of {limit:,}")
            message = decode(self._read(size, deadline))
        except OSError as error:
            raise ChannelError(str(error)) from None
        _log("from", self.peer, message)
        return message

    def _read(self, size: int, deadline: float | None) -> bytes:
        chunks = []
        while size:
            if deadline is not None and time.monotonic() >= deadline:
                raise ChannelError("timed out")
            self._socket.settimeout(deadline and max(1e-3, deadline - time.monotonic()))
            chunk, fds, _, _ = socket.recv_fds(self._socket, min(size, 2**16), 1)
            if not chunk:
                raise ChannelError("the connection was closed")
            self.received_fds += fds
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)
