"""A host pool whose hosts are started by a Monarch job.

A separate process, the job supervisor, holds the job. Its workers join a `Cluster` in the same way
as those that the user starts.
"""

import contextlib
import ipaddress
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from pytest_recbench.controller.groups.cluster import Cluster, ClusterOptions, RemoteHost
from pytest_recbench.controller.groups.hosts import Devices, HostPool
from pytest_recbench.launcher.local import LauncherError
from pytest_recbench.protocol.channel import Address
from pytest_recbench.protocol.environment import free_port
from pytest_recbench.protocol.hosts import JOB_SUPERVISOR_MODULE, RELEASE, Admitted, JobRequest
from pytest_recbench.protocol.launching import Runtime

_RELEASE_TIMEOUT = 60
_SHOWN_LINES = 12
_REJOIN_TIMEOUT = 10.0
"""Seconds for a lost worker to rejoin. Monarch itself takes a minute to notice a dead host."""


class JobSupervisorHandle:
    """Starts the job supervisor process, without waiting for its job, and later stops it."""

    def __init__(self, request: JobRequest) -> None:
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # A session of its own keeps Ctrl-C from ending it before it has released the job.
        self._process = subprocess.Popen(
            [sys.executable, "-m", JOB_SUPERVISOR_MODULE],
            cwd=request.folder,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            text=True,
            start_new_session=True,
        )
        self._send(request.model_dump_json())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self, *, release: bool) -> str:
        """End the job supervisor, and return the last lines of its output.

        With `release`, end the job even if it was to be kept.
        """
        self._send(RELEASE if release else "")
        try:
            self._process.communicate(timeout=_RELEASE_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with self._output:
            self._output.seek(0)
            output = "\n".join(self._output.read().splitlines()[-_SHOWN_LINES:])
        # Monarch only logs it when `scancel` fails.
        if self._process.returncode != 0 or "Failed to cancel" in output:
            warning = "recbench: the Monarch job may not have been released; check, and end it."
            print(warning, output, sep="\n", file=sys.stderr)
        return output

    def _send(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # It has ended, and its output says why.
            print(line, file=self._process.stdin, flush=True)


class MonarchPool(HostPool):
    """Gets hosts from a Monarch job, through a `Cluster` whose secret and address it generates.

    The job is requested from the hook after collection, when every conftest has been loaded.
    """

    remote = True

    def __init__(
        self, options: ClusterOptions, devices: Devices, admitted: Admitted, job: Callable[[], Any]
    ) -> None:
        self._options = options
        self._devices = devices
        self._admitted = admitted
        self._find_job = job
        self._cluster: Cluster | None = None
        self._job_supervisor: JobSupervisorHandle | None = None
        self._request: JobRequest | None = None
        self._failure: str | None = None
        self._all_have_joined = False
        """Whether all hosts of the current job have joined, even if some were lost since."""
        self.shared_folder = options.shared_folder

    def prepare(self, runtimes: Sequence[Runtime]) -> None:
        pass

    def instructions(self) -> list[str]:
        kept = "; they stay until `monarch kill recbench`" if self._options.keep_job else ""
        return [f"the hosts are {self._name}, awaited for {self._options.join_timeout:g} s{kept}"]

    @cached_property
    def _job(self) -> Any:
        try:
            job = self._find_job()
        except Exception:
            self._failure = f"pytest_recbench_monarch_job failed:\n{traceback.format_exc(-3)}"
            return None
        if job is not None and not hasattr(job, "dumps"):
            self._failure = (
                f"pytest_recbench_monarch_job returned {type(job).__name__}. Return a Monarch "
                "job, such as a SlurmJob, or None for processes on this machine."
            )
        return job

    @property
    def _is_local(self) -> bool:
        return self._job is None or type(self._job).__name__ in ("ProcessJob", "LocalJob")

    @property
    def _name(self) -> str:
        if self._is_local:
            return "Monarch's processes on this machine"
        return f"those of Monarch's {type(self._job).__name__}"

    def hosts(self, count: int, waiting: Callable[[str], None]) -> list[RemoteHost]:
        job = self._job
        if self._failure:
            raise LauncherError(self._failure)
        cluster, began = self._cluster or self._start(job), time.monotonic()

        def supervise(status: str) -> None:
            assert self._job_supervisor is not None
            ended = self._job_supervisor.has_ended
            if self._all_have_joined and (ended or time.monotonic() - began > _REJOIN_TIMEOUT):
                self._restart_job(cluster)
            elif ended:
                raise LauncherError("Monarch could not start the hosts:")
            waiting(status)

        try:
            hosts = cluster.hosts(count, supervise)
        except LauncherError as error:
            # No later test would fare better, so the job need not wait in a queue any longer.
            self._failure = f"{error}\n{self._stop_job_supervisor(release=False)}".strip()
            raise LauncherError(self._failure) from None
        self._all_have_joined = True
        return hosts

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()
        self._stop_job_supervisor(release=False)

    def _start(self, job: Any) -> Cluster:
        secret = secrets.token_hex(32)
        address = self._options.address or _controller_address(self._devices, local=self._is_local)
        target = replace(address, host=socket.gethostname()) if address.is_everywhere else address
        self._request = JobRequest(
            job=None if job is None else job.dumps().hex(),
            path=sys.path,
            keep=self._options.keep_job,
            controller=str(target),
            secret=secret,
            folder=self._admitted.started_in,
            environments=_environments(self._devices, local=self._is_local),
        )
        advice = (
            f"The hosts must reach pytest at {self._request.controller}, or else give "
            "--recbench-listen. If the job was still queued, raise the timeout."
        )
        options = replace(self._options, address=address)
        cluster = Cluster(options, secret.encode(), self._devices, self._admitted, advice)
        cluster.prepare([])
        self._cluster, self._job_supervisor = cluster, JobSupervisorHandle(self._request)
        return cluster

    def _restart_job(self, cluster: Cluster) -> None:
        """Replace the whole job, because Monarch cannot replace a single host."""
        assert self._request is not None
        cluster.start_over()
        self._stop_job_supervisor(release=True)
        self._job_supervisor, self._all_have_joined = JobSupervisorHandle(self._request), False

    def _stop_job_supervisor(self, *, release: bool) -> str:
        job_supervisor, self._job_supervisor = self._job_supervisor, None
        return job_supervisor.stop(release=release) if job_supervisor else ""


def _controller_address(devices: Devices, *, local: bool) -> Address:
    """Choose an address at which the hosts can reach the controller.

    It is this machine's name, by which the job's hosts already reach Monarch's client.
    """
    name = "127.0.0.1" if local else socket.gethostname()
    try:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(name, 0)]
        outward = [host for host in found if not ipaddress.ip_address(host).is_loopback]
        if outward or local or devices.hosts == 1:
            host = (outward or found)[0]
            return Address(host, free_port(host))
        problem = "it stands for loopback"
    except OSError as error:
        problem = str(error.strerror)
    raise LauncherError(
        f"hosts cannot find pytest by this machine's name, {name}: {problem}. "
        "Give --recbench-listen an address that they can reach."
    )


def _environments(devices: Devices, *, local: bool) -> list[dict[str, str]]:
    """Return the extra environment variables of each host.

    Local hosts get this run's variables, even in a kept job, and an equal share of the GPUs.
    """
    if not local:
        return [{}] * devices.hosts
    if not devices.type.accelerator:
        return [dict(os.environ)] * devices.hosts
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(devices.count))) if visible is None else visible.split(",")
    per_host = devices.count // devices.hosts
    shares = [
        ",".join(gpus[start : start + per_host]) for start in range(0, devices.count, per_host)
    ]
    return [{**os.environ, "CUDA_VISIBLE_DEVICES": share} for share in shares]
