"""Sending typed messages over a socket, and authenticating TCP connections.

A message is its length, its class name, and JSON. Nothing is pickled. In the handshake, both ends
prove that they know the shared secret without sending it.
"""

import hmac
import logging
import re
import secrets
import select
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.environment import SECRET_VARIABLE
from pytest_recbench.protocol.hosts import Challenge, Proof, Refused
from pytest_recbench.protocol.messages import MESSAGE_TYPES, Message
from pytest_recbench.redaction import redact

MAX_MESSAGE = 2**31
_HEADER = struct.Struct("!I")
_HUNG_UP = select.POLLHUP | select.POLLRDHUP
_LONGEST_LOG_LINE = 600
_LONGEST_REDACTED_TEXT = 4 * _LONGEST_LOG_LINE
LOG = logging.Logger("pytest_recbench.protocol")
"""Every message sent or received. It is outside logging's tree, so no test's capture sees it."""
HANDSHAKE_TIMEOUT = 10.0
HANDSHAKE_LIMIT = 4096
"""The largest message accepted during the handshake, in bytes."""
SILENCE = 10
"""Seconds without a TCP acknowledgement, after which a host counts as lost."""
_SHORTEST_SECRET = 16


def _log(direction: str, peer: str, message: Message) -> None:
    # Fields that may hold a secret are declared with `repr=False`.
    if LOG.handlers:
        LOG.debug(
            "%s %s: %.*s",
            direction,
            peer,
            _LONGEST_LOG_LINE,
            redact(repr(message)[:_LONGEST_REDACTED_TEXT]),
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
        """Return whether either end has closed. This reads nothing, so any thread may call it."""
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
        """Return the next message, of at most `limit` bytes, or raise `ChannelError`.

        Only a supervised process may wait with no timeout, since its controller ends the wait.
        """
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


# TCP connections between hosts


class WrongSecretError(RecbenchError):
    """The two ends of a connection have different secrets."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @property
    def is_everywhere(self) -> bool:
        """Whether this is a wildcard address, which can be listened on but not connected to."""
        return self.host in ("0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([^\s\[\]]+)\]|([^\s:\[\]]+)):([0-9]{1,5})", text.strip())
    if not match or not 0 < int(match[3]) < 2**16:
        raise RecbenchError(f"expected HOST:PORT, such as 10.0.0.1:29600, not {text!r}")
    return Address(match[1] or match[2], int(match[3]))


def read_secret(environment: Mapping[str, str]) -> bytes:
    secret = environment.get(SECRET_VARIABLE, "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise RecbenchError(
            f"set {SECRET_VARIABLE} to the same {_SHORTEST_SECRET} or more characters for pytest "
            "and every worker. `openssl rand -hex 32` makes a good one."
        )
    return secret.encode(errors="surrogateescape")


def open_channel(sock: socket.socket) -> Channel:
    """Wrap a TCP socket in a `Channel`, with keep-alive.

    The kernel answers the probes, so a rank that holds the GIL for an hour does not count as lost.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE * 1000)
    return Channel(sock)


def _sign(secret: bytes, *parts: str) -> str:
    return hmac.new(secret, "\0".join(parts).encode(), "sha256").hexdigest()


def _proves(proof: Proof, secret: bytes, *parts: str) -> bool:
    return hmac.compare_digest(proof.digest.encode(), _sign(secret, *parts).encode())


def challenge_worker(channel: Channel, secret: bytes) -> None:
    """Run the controller's half of the handshake.

    The worker proves the secret first, so that a stranger gets nothing to guess it from.
    """
    nonce = secrets.token_hex(32)
    channel.send(Challenge(nonce=nonce), timeout=HANDSHAKE_TIMEOUT)
    proof = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
    if not isinstance(proof, Proof):
        raise ChannelError("not a worker")
    if not _proves(proof, secret, "worker", nonce, proof.nonce):
        channel.send(Refused(reason="wrong secret"), timeout=HANDSHAKE_TIMEOUT)
        raise WrongSecretError(f"its {SECRET_VARIABLE} differs from pytest's")
    channel.send(Proof(nonce=nonce, digest=_sign(secret, "controller", nonce, proof.nonce)))


def answer_controller(channel: Channel, secret: bytes) -> None:
    """Run the worker's half of the handshake.

    The controller must prove the secret too, because a worker runs whatever it is told to.
    """
    challenge = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
    if not isinstance(challenge, Challenge):
        raise ChannelError("not a recbench controller")
    nonce = secrets.token_hex(32)
    channel.send(Proof(nonce=nonce, digest=_sign(secret, "worker", challenge.nonce, nonce)))
    reply = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
    if not (
        isinstance(reply, Proof) and _proves(reply, secret, "controller", challenge.nonce, nonce)
    ):
        raise WrongSecretError(
            f"refused: this worker's {SECRET_VARIABLE} differs from pytest's. Give both the same."
        )
