"""Choosing a group's sandbox on one host (overlays, Landlock or none), and the overlay sandbox."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job
from pytest_recbench.sandbox import landlock, linux
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.sandbox.landlock import LandlockSandbox
from pytest_recbench.sandbox.rules import (
    ROOT,
    NewFolders,
    PathRules,
    inductor_cache,
    make_rules,
)
from pytest_recbench.sandbox.view import UnavailableError, View

_WRITE_ANYWHERE_ADVICE = "Set `writes: [/]` to let it write anywhere, or see `recbench doctor`"


class OverlaySandbox(Sandbox):
    """Redirects writes to overlays, which the group's ranks on this host share and then discard."""

    def __init__(self, job: Job, view: View) -> None:
        super().__init__(job)
        self._view = view
        self._script_cwd: Path | None = None
        self._failure: BaseException | None = None

    def join(self) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor_cache()
        self._view.join()
        if self.job.redirect:
            self._view.enter(ROOT)

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        __tracebackhide__ = True
        if self.job.redirect:
            yield
            return
        self._view.check_still_there(Path(name).resolve() for name in self.job.sandbox.writes)
        self._script_cwd = cwd = Path.cwd()
        streams = sys.stdout, sys.stderr
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        self._view.enter(cwd)
        try:
            yield
        except BaseException as error:
            # Its frames hold the script's objects, whose finalizers must not run outside.
            self._failure = error
            raise
        finally:
            # Streams and signal handlers that the script installed could write to its files.
            sys.stdout, sys.stderr = streams
            for number, handler in handlers.items():
                if handler is not None and signal.getsignal(number) != handler:
                    signal.signal(number, handler)
            with contextlib.suppress(OSError):
                self._script_cwd = Path.cwd()
            self._view.leave(cwd)

    def before_exit(self) -> None:
        if self._script_cwd:
            with contextlib.suppress(FileNotFoundError):  # The script has removed its own folder.
                self._view.enter(self._script_cwd)

    def advice(self, error: BaseException) -> str | None:
        confined = self.job.redirect or error is self._failure
        return landlock.in_a_view(error) if confined else None

    def release(self) -> None:
        self._view.release()

    def close(self) -> None:
        self._view.close()


def make_sandbox(job: Job, folder: Path, always_real: list[Path], new: NewFolders) -> Sandbox:
    """Return the best sandbox that this machine supports. If it is not enough, `join` raises."""
    may_write_anywhere = str(ROOT) in job.sandbox.writes
    if not job.redirect and (not job.sandbox.script or (may_write_anywhere and not job.reference)):
        return Sandbox(job)
    try:
        rules = make_rules(job, always_real, new)
        try:
            return OverlaySandbox(job, View(folder, rules))
        except UnavailableError as error:
            why = str(error).strip()
        if linux.landlock_version():
            return LandlockSandbox(job, rules, why)
    except RecbenchError as error:
        return Sandbox(job, str(error))
    except OSError as error:
        return Sandbox(job, f"cannot make {error.filename} writable: {error.strerror}")
    what = "a script" if job.sandbox.script else "another revision"
    refusal = (
        f"{what} could overwrite your files, as this machine has neither Landlock nor overlays"
    )
    return Sandbox(
        job, None if may_write_anywhere else f"{refusal} ({why}). {_WRITE_ANYWHERE_ADVICE}"
    )


def describe_protection() -> str:
    """Probe for overlays and Landlock, and describe what would happen to a script's writes."""
    with tempfile.TemporaryDirectory(prefix="recbench-") as name:
        try:
            view = View(Path(name).resolve() / "view", PathRules())
        except UnavailableError as error:
            why = str(error).strip()
        else:
            view.close()
            place = "memory" if view.in_memory else tempfile.gettempdir()
            return f"protected by overlays: a script's writes go to {place}, and are discarded"
    fix = "For overlays, allow user namespaces, or in a container give it CAP_SYS_ADMIN"
    if linux.landlock_version():
        return f"protected by Landlock: a script's writes outside `writes` fail ({why}). {fix}"
    return f"not protected: scripts and revisions are refused without `writes: [/]` ({why}). {fix}"
