"""A host's worker, once it has joined: it does on this machine what the controller asks."""

import contextlib
import os
import socket
from collections.abc import Callable
from pathlib import Path

import psutil

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.local import LocalHost
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.host_messages import (
    Admitted,
    Attach,
    Done,
    Failed,
    Goodbye,
    Prepare,
    Start,
)
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Runtime, Spawn
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.paths import moved, translation


class Agent:
    """Serves one connection to the controller, through a `LocalHost` that ends with it."""

    def __init__(self, admitted: Admitted, connect: Callable[[], Channel]) -> None:
        self._connect = connect
        self._translate = translation(admitted.project, admitted.started_in, Path.cwd())
        self._host = LocalHost()

    def serve(self, channel: Channel) -> None:
        """Until the run ends. ChannelError if the connection does first."""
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
                self._host.prepare(self._runtime(request.runtime))
            case Start():
                with contextlib.closing(self._connect()) as channel:
                    channel.send(Attach(ticket=request.ticket))
                    runtime = self._runtime(request.runtime)
                    self._host.spawn_on(channel.fileno(), runtime, self._spawn(request))
            case Poll():
                return self._host.poll(request.group, request.stacks)
            case Pause():
                return self._host.pause(request.group, request.paused)
            case Kill():
                return self._host.kill(request.group, request.ranks)
        return Done()

    def _runtime(self, runtime: Runtime) -> Runtime:
        return runtime.model_copy(
            update={
                "python": runtime.python and self._translate(runtime.python),
                "path": [self._translate(entry) for entry in runtime.path],
                "environment": {**os.environ, **runtime.environment},
            }
        )

    def _spawn(self, start: Start) -> Spawn:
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
