"""TCP connections whose two ends have proved the shared secret, without sending it."""

import hmac
import re
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.environment import SECRET_VARIABLE
from pytest_recbench.protocol.host_messages import Challenge, Proof, Refused

HANDSHAKE_TIMEOUT = 10.0
HANDSHAKE_LIMIT = 4096
SILENCE = 10
"""Seconds without an acknowledgement from the other kernel, after which a host is lost."""
_SHORTEST_SECRET = 16


class WrongSecretError(RecbenchError):
    pass


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @property
    def is_everywhere(self) -> bool:
        """Whether it stands for all of this machine's interfaces, so that nobody can dial it."""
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
    """The kernels keep it alive, so a rank that holds the GIL for an hour is not taken for lost."""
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
    """The worker proves itself first, so that a stranger gets nothing to guess the secret from."""
    ours = secrets.token_hex(32)
    channel.send(Challenge(nonce=ours), timeout=HANDSHAKE_TIMEOUT)
    proof = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
    if not isinstance(proof, Proof):
        raise ChannelError("not a worker")
    if not _proves(proof, secret, "worker", ours, proof.nonce):
        channel.send(Refused(reason="wrong secret"), timeout=HANDSHAKE_TIMEOUT)
        raise WrongSecretError(f"its {SECRET_VARIABLE} differs from pytest's")
    channel.send(Proof(nonce=ours, digest=_sign(secret, "controller", ours, proof.nonce)))


def answer_controller(channel: Channel, secret: bytes) -> None:
    """The controller proves itself too: a worker runs whatever it is told to."""
    challenge = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
    if not isinstance(challenge, Challenge):
        raise ChannelError("not a recbench controller")
    ours = secrets.token_hex(32)
    channel.send(Proof(nonce=ours, digest=_sign(secret, "worker", challenge.nonce, ours)))
    reply = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
    if not (
        isinstance(reply, Proof) and _proves(reply, secret, "controller", challenge.nonce, ours)
    ):
        raise WrongSecretError(
            f"refused: this worker's {SECRET_VARIABLE} differs from pytest's. Give both the same."
        )
