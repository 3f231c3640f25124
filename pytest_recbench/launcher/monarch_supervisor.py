"""The keeper: a process that holds one Monarch job for pytest, and releases it when pytest ends.

It is a process of its own so that it outlives a pytest that is killed, and so that Monarch's
threads and signal handlers stay out of pytest.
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
"""Not Monarch's default place, where it would end a user's own job for differing from ours."""


class JobSupervisor:
    def __init__(self, order: JobRequest) -> None:
        self._order = order
        sys.path += order.path
        hosts = {MESH: len(order.environments)}
        self._job = job_loads(bytes.fromhex(order.job)) if order.job else ProcessJob(hosts)
        self._processes: Any = None
        self._is_stored = False
        """Whether a later run could find the job. If not, it must not be kept."""
        self._served = threading.Event()
        self._ending = threading.Lock()

    def serve(self) -> None:
        """Until every worker has been dismissed."""
        order = self._order
        try:
            state = self._job.state(str(_KEPT_JOB) if order.keep else None)
            self._is_stored, hosts = order.keep, getattr(state, MESH)
            if hosts.size() != len(order.environments):
                raise RecbenchError(
                    f"the job has {hosts.size()} in {MESH!r}, and --recbench-hosts is "
                    f"{len(order.environments)}. Make them equal"
                )
            self._processes = hosts.spawn_procs()
            self._processes.spawn("recbench", WorkerSupervisor).serve.call(order).get()
        finally:
            self._served.set()

    def end(self, *, release: bool, error: object = None) -> NoReturn:
        """From any thread. The first call decides, and the status says whether it succeeded."""
        with self._ending:
            status = 1
            try:
                if error:
                    print(
                        f"{type(error).__name__}: {_RUST_FRAMES.split(str(error))[0]}", flush=True
                    )
                self._let_work_finish()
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

    def _let_work_finish(self) -> None:
        """A job that is being submitted cannot be ended yet, and workers remove their files."""
        deadline = time.monotonic() + _SUBMIT_TIMEOUT
        while not (self._job.active or self._served.wait(0.1) or time.monotonic() > deadline):
            pass
        if self._processes is not None:
            self._served.wait(_STOP_TIMEOUT)


def _await_the_end(job_supervisor: JobSupervisor, pytest: int) -> NoReturn:
    # A process that pytest has forked could hold the input open after pytest's own end.
    while os.getppid() == pytest:
        if select.select([sys.stdin], [], [], _CHECK_INTERVAL)[0]:
            job_supervisor.end(release=sys.stdin.readline().strip() == RELEASE)
    job_supervisor.end(release=False)


def main() -> None:
    pytest = os.getppid()
    # Unbuffered, so that a second line is left for `select` to find.
    job_supervisor = JobSupervisor(JobRequest.model_validate_json(sys.stdin.buffer.raw.readline()))  # type: ignore[union-attr]

    def end_soon(*, release: bool, error: object = None) -> None:
        threading.Thread(
            target=job_supervisor.end, kwargs={"release": release, "error": error}
        ).start()

    monarch.actor.unhandled_fault_hook = lambda failure: end_soon(release=True, error=failure)
    signal.signal(signal.SIGTERM, lambda *_: end_soon(release=False))
    watcher = threading.Thread(target=_await_the_end, args=(job_supervisor, pytest))
    watcher.start()
    try:
        job_supervisor.serve()
    except BaseException as error:  # A panic in Monarch's Rust code is no `Exception`.
        job_supervisor.end(release=True, error=error)


if __name__ == "__main__":
    main()
