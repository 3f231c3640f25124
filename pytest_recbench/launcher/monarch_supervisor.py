"""The job supervisor: a process that holds a Monarch job, and releases it when pytest ends.

It is a separate process so that it outlives a pytest that is killed, and so that Monarch's threads
and signal handlers stay out of pytest.
"""

import os
import re
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import monarch.actor
from monarch.job import ProcessJob, job_loads

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.monarch_actor import WorkerSupervisor
from pytest_recbench.protocol.hosts import MESH, RELEASE, JobRequest

_CHECK_INTERVAL = 1.0
_SUBMIT_TIMEOUT = 30.0
_STOP_TIMEOUT = 5.0
_RUST_FRAMES = re.compile(r"\s(?:Stack backtrace:|0: \S+::)")
_KEPT_JOB = Path(".monarch/recbench/state.pkl")
"""A kept job's state. At Monarch's default path, it would replace and end the user's own job."""


class JobSupervisor:
    """Starts the requested Monarch job, runs a worker on each host, and ends or keeps the job."""

    def __init__(self, request: JobRequest) -> None:
        self._request = request
        sys.path += request.path
        hosts = {MESH: len(request.environments)}
        self._job = job_loads(bytes.fromhex(request.job)) if request.job else ProcessJob(hosts)
        self._processes: Any = None
        self._is_stored = False
        """Whether a later run could find the job. If not, it must not be kept."""
        self._served = threading.Event()
        self._ending = threading.Lock()

    def serve(self) -> None:
        """Start the job and its workers, and wait until every worker has been dismissed."""
        request = self._request
        try:
            state = self._job.state(str(_KEPT_JOB) if request.keep else None)
            self._is_stored, hosts = request.keep, getattr(state, MESH)
            if hosts.size() != len(request.environments):
                raise RecbenchError(
                    f"the job has {hosts.size()} in {MESH!r}, and --recbench-hosts is "
                    f"{len(request.environments)}. Make them equal"
                )
            self._processes = hosts.spawn_procs()
            self._processes.spawn("recbench", WorkerSupervisor).serve.call(request).get()
        finally:
            self._served.set()

    def end(self, *, release: bool, error: object = None) -> NoReturn:
        """End the job, or only its processes if it is to be kept, and exit this process.

        `release` ends even a kept job. Any thread may call this, and the first call decides. The
        exit status says whether it succeeded.
        """
        with self._ending:
            status = 1
            try:
                if error:
                    print(
                        f"{type(error).__name__}: {_RUST_FRAMES.split(str(error))[0]}", flush=True
                    )
                self._await_submission_and_cleanup()
                if release or not self._is_stored:
                    self._job.kill()
                    if self._is_stored:
                        _KEPT_JOB.unlink(missing_ok=True)
                elif self._processes is not None:
                    self._processes.stop().get(timeout=_STOP_TIMEOUT)
                status = 0
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(status)  # Another thread may be in a call to Monarch that never returns.

    def _await_submission_and_cleanup(self) -> None:
        """Wait until the job is submitted and so can be ended, and for workers to clean up."""
        deadline = time.monotonic() + _SUBMIT_TIMEOUT
        while not (self._job.active or self._served.wait(0.1) or time.monotonic() > deadline):
            pass
        if self._processes is not None:
            self._served.wait(_STOP_TIMEOUT)


def _watch_pytest(job_supervisor: JobSupervisor, pytest_pid: int) -> NoReturn:
    """End the job supervisor when pytest writes to its input, closes that, or dies."""
    # A process that pytest has forked could hold the input open after pytest's own end.
    while os.getppid() == pytest_pid:
        if select.select([sys.stdin], [], [], _CHECK_INTERVAL)[0]:
            job_supervisor.end(release=sys.stdin.readline().strip() == RELEASE)
    job_supervisor.end(release=False)


def main() -> None:
    pytest_pid = os.getppid()
    # Unbuffered, so that a second line is left for `select` to find.
    job_supervisor = JobSupervisor(JobRequest.model_validate_json(sys.stdin.buffer.raw.readline()))  # type: ignore[union-attr]

    def end_soon(*, release: bool, error: object = None) -> None:
        threading.Thread(
            target=job_supervisor.end, kwargs={"release": release, "error": error}
        ).start()

    monarch.actor.unhandled_fault_hook = lambda failure: end_soon(release=True, error=failure)
    signal.signal(signal.SIGTERM, lambda *_: end_soon(release=False))
    watcher = threading.Thread(target=_watch_pytest, args=(job_supervisor, pytest_pid))
    watcher.start()
    try:
        job_supervisor.serve()
    except BaseException as error:  # A panic in Monarch's Rust code is no `Exception`.
        job_supervisor.end(release=True, error=error)


if __name__ == "__main__":
    main()
