"""A remote host's agent, which joins the run and then starts ranks for the controller."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from pytest_recbench import stack
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.local import LocalHost
from pytest_recbench.protocol.channel import (
    HANDSHAKE_TIMEOUT,
    Address,
    Channel,
    ChannelError,
    answer_controller,
    open_channel,
)
from pytest_recbench.protocol.hosts import (
    Admitted,
    Attach,
    Done,
    Failed,
    Goodbye,
    Join,
    Prepare,
    Refused,
    Start,
)
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Runtime, Spawn
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.paths import moved, translation
from pytest_recbench.protocol.software import own_software

_RETRY_INTERVAL = 0.5


class Agent:
    """Serves one connection to the controller, through a `LocalHost` that ends with it."""

    def __init__(self, admitted: Admitted, connect: Callable[[], Channel]) -> None:
        self._connect = connect
        self._translate = translation(admitted.project, admitted.started_in, Path.cwd())
        self._host = LocalHost()

    def serve(self, channel: Channel) -> None:
        """Handle requests until the run ends. Raise `ChannelError` if the connection is lost."""
        with contextlib.closing(self._host), contextlib.closing(channel):
            # The connection's keep-alive bounds this wait.
            while not isinstance(request := channel.receive(timeout=None), Goodbye):
                try:
                    reply = self._handle(request)
                except (RecbenchError, ChannelError, OSError) as error:
                    reply = Failed(text=str(error))
                if not isinstance(request, Prepare):
                    channel.send(reply)

    def _handle(self, request: Message) -> Message:
        match request:
            case Prepare():
                self._host.prepare(self._local_runtime(request.runtime))
            case Start():
                with contextlib.closing(self._connect()) as channel:
                    channel.send(Attach(ticket=request.ticket))
                    runtime = self._local_runtime(request.runtime)
                    self._host.spawn_on(channel.fileno(), runtime, self._local_spawn(request))
            case Poll():
                return self._host.poll(request.group, request.stacks)
            case Pause():
                return self._host.pause(request.group, request.paused)
            case Kill():
                return self._host.kill(request.group, request.ranks)
        return Done()

    def _local_runtime(self, runtime: Runtime) -> Runtime:
        """Return the runtime with this host's paths and environment."""
        return runtime.model_copy(
            update={
                "python": runtime.python and self._translate(runtime.python),
                "path": [self._translate(entry) for entry in runtime.path],
                "environment": {**os.environ, **runtime.environment},
            }
        )

    def _local_spawn(self, start: Start) -> Spawn:
        """Return the `Spawn` with this host's paths and network interface."""
        job, environment = moved(start.spawn.job, self._translate), start.spawn.environment
        job.project = self._translate(job.project)
        job.coverage_file = job.coverage_file and self._translate(job.coverage_file)
        writes = (self._translate(one) + "/" * one.endswith("/") for one in job.sandbox.writes)
        job.sandbox = job.sandbox.model_copy(
            update={"writes": tuple(one.replace("//", "/") for one in writes)}
        )
        # gloo would go by the host's name, which often resolves to loopback.
        if "GLOO_SOCKET_IFNAME" not in os.environ:
            environment = {**environment, "GLOO_SOCKET_IFNAME": _interface(start.address)}
        return start.spawn.model_copy(update={"job": job, "environment": environment})


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        families = (socket.AF_INET, socket.AF_INET6)
        if any(e.family in families and e.address.partition("%")[0] == address for e in entries):
            return name
    raise RecbenchError(f"no network interface has the address {address}; set GLOO_SOCKET_IFNAME")


class Joiner:
    """Makes the agent's connections: the first to join the run, then one for each rank."""

    def __init__(self, address: Address, secret: bytes) -> None:
        self._address = address
        self._secret = secret

    def connect(self) -> tuple[Channel, str]:
        """Open an authenticated connection, and return it with this end's address."""
        target = (self._address.host, self._address.port)
        with contextlib.ExitStack() as on_failure:
            sock = socket.create_connection(target, HANDSHAKE_TIMEOUT)
            on_failure.callback(sock.close)
            channel = open_channel(sock)
            answer_controller(channel, self._secret)
            on_failure.pop_all()
        return channel, sock.getsockname()[0]

    def join(self, wait: float, *, returning: bool) -> tuple[Channel, Admitted]:
        """Offer this host to the controller, retrying for up to `wait` seconds.

        With `returning`, the host has joined before, so a refused connection means pytest is gone.
        """
        slots = os.environ.get("LOCAL_WORLD_SIZE")
        offer = Join(
            name=socket.gethostname(),
            address="",
            order=int(os.environ.get("GROUP_RANK", 0)),
            slots=int(slots) if slots else None,
            gpus=stack.visible_gpus(),
            software=own_software(),
        )
        deadline = time.monotonic() + wait
        while True:
            try:
                return self._try_to_join(offer)
            except (OSError, ChannelError) as error:
                if returning and isinstance(error, ConnectionRefusedError):
                    raise RecbenchError("pytest has gone without ending its run") from None
                if time.monotonic() > deadline:
                    raise RecbenchError(
                        f"could not join pytest at {self._address} within {wait:g} s: {error}. "
                        "Check its --recbench-listen, and the firewall."
                    ) from None
            time.sleep(_RETRY_INTERVAL)

    def _try_to_join(self, offer: Join) -> tuple[Channel, Admitted]:
        channel, address = self.connect()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(channel.close)
            channel.send(offer.model_copy(update={"address": address}))
            answer = channel.receive(HANDSHAKE_TIMEOUT)
            if isinstance(answer, Refused) and not answer.retry:
                raise RecbenchError(f"this host is refused: {answer.reason}")
            if not isinstance(answer, Admitted):
                raise ChannelError(getattr(answer, "reason", "an unexpected answer"))
            on_failure.pop_all()
        return channel, answer
