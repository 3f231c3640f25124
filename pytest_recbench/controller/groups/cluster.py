"""A host pool whose hosts join over TCP.

`Listener` authenticates connections, `Cluster` admits hosts and waits for the missing ones, and
`RemoteHost` is the controller's handle on one host's agent.
"""

import contextlib
import ipaddress
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pytest_recbench.controller.groups.hosts import Devices, HostPool
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.local import (
    KILL_TIMEOUT,
    REPLY_TIMEOUT,
    START_TIMEOUT,
    LauncherError,
)
from pytest_recbench.protocol.channel import (
    HANDSHAKE_LIMIT,
    HANDSHAKE_TIMEOUT,
    SILENCE,
    Address,
    Channel,
    ChannelError,
    WrongSecretError,
    challenge_worker,
    open_channel,
)
from pytest_recbench.protocol.environment import listen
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
from pytest_recbench.protocol.launching import Kill, Pause, Poll, Runtime, Spawn, Status
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.software import own_software, software_differences
from pytest_recbench.units import plural

_HANDSHAKES_AT_ONCE = 128
Welcome = Callable[[Channel, Message, str], None]
"""Takes over an authenticated connection, given its first message and the local address."""
_Reply = TypeVar("_Reply", bound=Message)


class Listener:
    """Accepts connections in background threads, and passes on those that prove the secret."""

    def __init__(self, address: Address, secret: bytes, welcome: Welcome) -> None:
        self.wrong_secret: str | None = None
        """A message about the last worker that was refused for a wrong secret."""
        self._secret = secret
        self._welcome = welcome
        self._handshake_slots = threading.BoundedSemaphore(_HANDSHAKES_AT_ONCE)
        self._closed = False
        try:
            self._socket = listen(address.host, address.port)
        except OSError as error:
            raise RecbenchError(
                f"cannot listen on {address}: {error.strerror}. Give --recbench-listen an address "
                "of this machine, and a free port."
            ) from None
        threading.Thread(target=self._accept, name="recbench-listener", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._socket.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock, peer = self._socket.accept()
            except OSError:
                time.sleep(0.1)  # closed, or out of descriptors
                continue
            if self._handshake_slots.acquire(blocking=False):
                threading.Thread(
                    target=self._authenticate, args=(sock, peer[0]), daemon=True
                ).start()
            else:
                sock.close()  # a worker tries again

    def _authenticate(self, sock: socket.socket, peer: str) -> None:
        try:
            channel = open_channel(sock)
            challenge_worker(channel, self._secret)
            first = channel.receive(HANDSHAKE_TIMEOUT, HANDSHAKE_LIMIT)
            self._welcome(channel, first, sock.getsockname()[0])
        except WrongSecretError as error:
            self.wrong_secret = f"a worker at {peer} was refused: {error}"
            sock.close()
        except (ChannelError, OSError):
            sock.close()
        finally:
            self._handshake_slots.release()


class RemoteHost:
    """A `Host` that is reached through its agent. A host that rejoins gets a new instance."""

    def __init__(self, channel: Channel, join: Join, controller_address: str) -> None:
        self.join = join
        self.name = f"host {join.name} ({join.address})"
        self.address = join.address
        self.controller_address = controller_address
        """The address at which this host reaches the controller."""
        self._channel = channel
        channel.peer = self.name
        self._ticket = ""
        self._attached: queue.SimpleQueue[Channel] = queue.SimpleQueue()

    @property
    def connected(self) -> bool:
        return not self._channel.hung_up()

    def attach(self, ticket: str, channel: Channel) -> bool:
        """Take a new rank's connection if the ticket is this host's, and return whether it is.

        The listener's threads call this.
        """
        if matches := bool(ticket) and ticket == self._ticket:
            self._attached.put(channel)
        return matches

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
            # Interrupted: the late reply would be mistaken for the next one. The worker rejoins.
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


@dataclass(frozen=True)
class ClusterOptions:
    """The command-line options for a run on several hosts."""

    address: Address | None
    """Where the controller listens. None lets the Monarch pool choose."""
    join_timeout: float
    shared_folder: str | None
    launcher: str = "torchrun"
    keep_job: bool = False


def worker_command(address: Address, devices: Devices) -> str:
    """Return the command that the user must run on each host."""
    target = Address("THIS_HOST", address.port) if address.is_everywhere else address
    per_host = devices.count // devices.hosts
    return f"torchrun --standalone --nproc-per-node {per_host} -m pytest_recbench worker {target}"


class Cluster(HostPool):
    """Hosts whose workers the user starts. They join over TCP, and may come back after a loss."""

    remote = True

    def __init__(
        self,
        options: ClusterOptions,
        secret: bytes,
        devices: Devices,
        admitted: Admitted,
        advice: str | None = None,
    ) -> None:
        """`advice` replaces the worker command in the error about missing hosts."""
        assert options.address is not None
        self._address = options.address
        self._advice = advice or f"On each host, run: {worker_command(options.address, devices)}"
        self._secret = secret
        self._options = options
        self._devices = devices
        self._admitted = admitted
        self._lock = threading.Lock()
        self._hosts: list[RemoteHost] = []
        self._lost: list[str] = []
        self._refusal: str | None = None
        self._incomplete_since: float | None = None
        self._listener: Listener | None = None
        self.shared_folder = options.shared_folder

    def prepare(self, runtimes: Sequence[Runtime]) -> None:
        if self._listener is None:
            self._incomplete_since = time.monotonic()
            self._listener = Listener(self._address, self._secret, self._welcome)

    def instructions(self) -> list[str]:
        return [f"on each host, run: {worker_command(self._address, self._devices)}"]

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        with self._lock:
            for host in self._hosts:
                host.dismiss()

    def start_over(self) -> None:
        """Dismiss the remaining hosts, and restart the join timeout for a new set."""
        with self._lock:
            while self._hosts:
                self._hosts.pop().dismiss()
            self._incomplete_since = time.monotonic()

    def hosts(self, count: int, waiting: Callable[[str], None]) -> list[RemoteHost]:
        """Wait for all hosts, and return the first `count`.

        Waiting for all, even if fewer would do, means that a test always gets the same ones.
        """
        while True:
            with self._lock:
                self._drop_lost()
                present = sorted(self._hosts, key=lambda h: (h.join.order, h.join.name, h.address))
                if len(present) == self._devices.hosts:
                    return _with_reachable_addresses(present[:count])
                # All tests share one timeout, or else each would wait for it in full.
                waited = time.monotonic() - (self._incomplete_since or 0.0)
                if self._refusal or waited > self._options.join_timeout:
                    raise LauncherError(self._describe_missing_hosts(present))
            waiting(f"waiting for hosts, {len(present)} of {self._devices.hosts} have joined")
            time.sleep(0.1)

    def _describe_missing_hosts(self, present: list[RemoteHost]) -> str:
        count = f"only {len(present)} of {plural(self._devices.hosts, 'host')} joined"
        waited = f" within {self._options.join_timeout:g} s (--recbench-join-timeout)"
        wrong_secret = self._listener.wrong_secret if self._listener else None
        lines = [
            self._refusal,
            count if self._refusal else count + waited,
            *(f"  {host.name} is here" for host in present),
            *(f"  {name} was lost" for name in self._lost),
            wrong_secret and f"  {wrong_secret}",
            self._advice,
        ]
        return "\n".join(filter(None, lines))

    def _drop_lost(self) -> None:
        for host in [host for host in self._hosts if not host.connected]:
            host.dismiss()
            self._hosts.remove(host)
            self._lost = [*(name for name in self._lost if name != host.name), host.name]
            self._incomplete_since = self._incomplete_since or time.monotonic()

    def _welcome(self, channel: Channel, first: Message, own_address: str) -> None:
        with self._lock:
            if isinstance(first, Join):
                self._register_host(RemoteHost(channel, first, own_address), channel)
            elif not (
                isinstance(first, Attach)
                and any(host.attach(first.ticket, channel) for host in self._hosts)
            ):
                channel.close()

    def _register_host(self, host: RemoteHost, channel: Channel) -> None:
        self._drop_lost()
        if len(self._hosts) == self._devices.hosts:
            answer: Message = Refused(reason="all the hosts that it needs have joined", retry=True)
        elif objection := self._reason_to_refuse(host.join):
            self._refusal = f"{host.name} is refused: {objection}"
            answer = Refused(reason=objection)
        else:
            answer = self._admitted
        channel.send(answer, timeout=1)
        if isinstance(answer, Refused):
            channel.close()
            return
        self._hosts.append(host)
        self._lost = [name for name in self._lost if name != host.name]
        if len(self._hosts) == self._devices.hosts:
            self._incomplete_since = self._refusal = None

    def _reason_to_refuse(self, join: Join) -> str | None:
        """Return why the host cannot join this run, or None if it can."""
        references = [("pytest", own_software(), False)]
        references += [(host.name, host.join.software, True) for host in self._hosts[:1]]
        for name, software, same_builds in references:
            if found := software_differences(join.software, software, same_builds=same_builds):
                return f"unlike {name} it has {'; '.join(found)}. Install the same on every host."
        needed = self._devices.count // self._devices.hosts
        if self._devices.type.accelerator and join.gpus < needed:
            return f"it sees {plural(join.gpus, 'GPU')}, and the run needs {needed} on each host."
        if join.slots is not None and join.slots < needed:
            return f"its --nproc-per-node is {join.slots}, and the run needs {needed} on each host."
        return None


def _with_reachable_addresses(hosts: list[RemoteHost]) -> list[RemoteHost]:
    """Give hosts that joined over loopback an address that the other hosts can reach.

    Such a host is the controller's machine, so it takes the controller's address.
    """
    on_loopback = [host for host in hosts if ipaddress.ip_address(host.join.address).is_loopback]
    if others := [host for host in hosts if host not in on_loopback]:
        for host in on_loopback:
            host.address = others[0].controller_address
    return hosts
