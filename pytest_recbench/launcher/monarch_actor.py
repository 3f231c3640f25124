"""The Monarch actor that runs `recbench worker` on one host."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from monarch.actor import Actor, current_rank, endpoint

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.environment import SECRET_VARIABLE, SUPERVISOR_VARIABLE
from pytest_recbench.protocol.hosts import JobRequest

_QUICK = 5.0
_QUICK_DEATHS = 3


class WorkerSupervisor(Actor):  # type: ignore[misc]
    @endpoint  # type: ignore[untyped-decorator]
    async def serve(self, order: JobRequest) -> None:
        """Returns when pytest has dismissed the host."""
        await asyncio.to_thread(_supervise, order, current_rank().rank)


def _supervise(order: JobRequest, host: int) -> None:
    environment = {
        **os.environ,
        **order.environments[host],
        "GROUP_RANK": str(host),
        "LOCAL_RANK": "0",
        SECRET_VARIABLE: order.secret,
        SUPERVISOR_VARIABLE: str(os.getpid()),
    }
    command = [sys.executable, "-m", "pytest_recbench", "worker", order.controller]
    folder = order.folder if Path(order.folder).is_dir() else None
    # A file, since a pipe would stay open for as long as any process that a killed worker left.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status, quick_deaths = -1, 0
        # It starts again after a signal. A worker that gave up by itself would only do so again.
        while status < 0 and quick_deaths < _QUICK_DEATHS:
            began = time.monotonic()
            status = subprocess.call(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            quick_deaths = quick_deaths + 1 if time.monotonic() - began < _QUICK else 0
        if status:
            output.seek(0)
            raise RecbenchError(f"the worker of host {host} ended with {status}:\n{output.read()}")
