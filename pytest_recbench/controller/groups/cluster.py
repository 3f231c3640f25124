"""The hosts that have joined this run: who is admitted, and how long the others are awaited."""

import ipaddress
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_recbench.controller.groups.allocation import Devices
from pytest_recbench.controller.groups.listener import Listener
from pytest_recbench.controller.groups.pools import HostPool
from pytest_recbench.controller.groups.remote import RemoteHost
from pytest_recbench.launcher.handle import LauncherError
from pytest_recbench.protocol.channel import Channel
from pytest_recbench.protocol.handshake import Address
from pytest_recbench.protocol.host_messages import Admitted, Attach, Join, Refused
from pytest_recbench.protocol.launching import Runtime
from pytest_recbench.protocol.messages import Message
from pytest_recbench.protocol.software import own_software, software_differences
from pytest_recbench.units import plural


@dataclass(frozen=True)
class ClusterOptions:
    address: Address | None
    """None if the launcher is to choose."""
    join_timeout: float
    shared_folder: str | None
    launcher: str = "torchrun"
    keep_job: bool = False


def worker_command(address: Address, devices: Devices) -> str:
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
        """`advice` ends the message about missing hosts, if the user is not to start them."""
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
        """Dismiss the hosts that are left, and give a new set the whole time to join."""
        with self._lock:
            while self._hosts:
                self._hosts.pop().dismiss()
            self._incomplete_since = time.monotonic()

    def hosts(self, count: int, waiting: Callable[[str], None]) -> list[RemoteHost]:
        """Waits for all hosts even if fewer would do, so that a test always gets the same ones."""
        while True:
            with self._lock:
                self._drop_lost()
                present = sorted(self._hosts, key=lambda h: (h.join.order, h.join.name, h.address))
                if len(present) == self._devices.hosts:
                    return _reachable(present[:count])
                # Counted once for all tests: each would otherwise wait the whole time again.
                waited = time.monotonic() - (self._incomplete_since or 0.0)
                if self._refusal or waited > self._options.join_timeout:
                    raise LauncherError(self._shortage(present))
            waiting(f"waiting for hosts, {len(present)} of {self._devices.hosts} have joined")
            time.sleep(0.1)

    def _shortage(self, present: list[RemoteHost]) -> str:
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
                self._seat(RemoteHost(channel, first, own_address), channel)
            elif not (
                isinstance(first, Attach)
                and any(host.attach(first.ticket, channel) for host in self._hosts)
            ):
                channel.close()

    def _seat(self, host: RemoteHost, channel: Channel) -> None:
        self._drop_lost()
        if len(self._hosts) == self._devices.hosts:
            answer: Message = Refused(reason="all the hosts that it needs have joined", retry=True)
        elif objection := self._objection(host.join):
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

    def _objection(self, join: Join) -> str | None:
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


def _reachable(hosts: list[RemoteHost]) -> list[RemoteHost]:
    """A worker beside pytest may have joined over loopback, where the others cannot find it."""
    beside = [host for host in hosts if ipaddress.ip_address(host.join.address).is_loopback]
    if others := [host for host in hosts if host not in beside]:
        for host in beside:
            host.address = others[0].controller_address
    return hosts
