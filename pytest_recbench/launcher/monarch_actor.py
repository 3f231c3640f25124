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

_QUICK_DEATH_SECONDS = 5.0
_MAX_QUICK_DEATHS = 3


class WorkerSupervisor(Actor):  # type: ignore[misc]
    """Runs one host's worker, and restarts it if a signal kills it."""

    @endpoint  # type: ignore[untyped-decorator]
    async def serve(self, order: JobRequest) -> None:
        """Run the worker until the controller dismisses the host."""
        await asyncio.to_thread(_supervise, order, current_rank().rank)


def _supervise(request: JobRequest, host: int) -> None:
    environment = {
        **os.environ,
        **request.environments[host],
        "GROUP_RANK": str(host),
        "LOCAL_RANK": "0",
        SECRET_VARIABLE: request.secret,
        SUPERVISOR_VARIABLE: str(os.getpid()),
    }
    command = [sys.executable, "-m", "pytest_recbench", "worker", request.controller]
    folder = request.folder if Path(request.folder).is_dir() else None
    # A file, since a pipe would stay open for as long as any process that a killed worker left.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status, quick_deaths = -1, 0
        # Restart only after a signal. A worker that exited with an error would do so again.
        while status < 0 and quick_deaths < _MAX_QUICK_DEATHS:
            began = time.monotonic()
            status = subprocess.call(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            quick_deaths = (
                quick_deaths + 1 if time.monotonic() - began < _QUICK_DEATH_SECONDS else 0
            )
        if status:
            output.seek(0)
            raise RecbenchError(f"the worker of host {host} ended with {status}:\n{output.read()}")
