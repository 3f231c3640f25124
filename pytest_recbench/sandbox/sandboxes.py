"""The protection that a group's ranks get on one host: a private view, Landlock, or none."""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job
from pytest_recbench.sandbox import linux, refusals
from pytest_recbench.sandbox.rules import (
    ROOT,
    NewFolders,
    Rules,
    inductor_cache,
    make_rules,
    remove_tree,
)
from pytest_recbench.sandbox.view import UnavailableError, View

_ANYWHERE = "Set `writes: [/]` to let it write anywhere, or see `recbench doctor`"


class Sandbox:
    """The launcher makes one for each group, and its ranks inherit it. This one protects nothing.

    A revision's ranks are confined from their start. Other ranks are confined while a script runs,
    so that the test around it keeps its own writes.
    """

    def __init__(self, job: Job, refusal: str | None = None) -> None:
        self.job = job
        self._refusal = refusal

    def join(self) -> None:
        """Called by a new rank, before it has a second thread."""
        if self._refusal:
            raise RecbenchError(self._refusal)

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        yield

    def before_exit(self) -> None:
        """Called by a rank before its exit handlers, among which may be a script's."""

    def advice(self, error: BaseException) -> str | None:
        """Say what to do about a test's error, if the sandbox may have caused it."""
        return None

    def let_go(self) -> None:
        """Called by a new rank of another group, which has inherited this too."""

    def close(self) -> None:
        """Called by the launcher, once the ranks have ended."""


class OverlaySandbox(Sandbox):
    """Writes succeed, are seen by the group's ranks on this host, and are discarded with them."""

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
            # The script's own might write to its files.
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
        return refusals.in_a_view(error) if confined else None

    def let_go(self) -> None:
        self._view.let_go()

    def close(self) -> None:
        self._view.close()


class LandlockSandbox(Sandbox):
    """Writes fail unless they are allowed. Once a script has begun, that holds for its test too."""

    def __init__(self, job: Job, rules: Rules, why: str) -> None:
        super().__init__(job)
        self._why = why
        self._allowed = [own for path, own in rules.real.items() if own == path]
        self._allowed += rules.copied_out
        self._confined = job.redirect is not None
        self._database: Path | None = None
        project = Path(job.project).resolve()
        self._kept = {project, *(map(Path, job.redirect.linked) if job.redirect else ())}
        self._kept &= set(rules.private)
        for path in rules.copied_out:
            if not path.exists():
                raise RecbenchError(
                    f"`writes` names {path}, which does not exist. If it is a folder, end it with "
                    f"a /. If it is a file, create it first: {refusals.only_landlock(why)}"
                )
        theirs = [*rules.hidden, *(path for path, own in rules.real.items() if own != path)]
        for path in theirs if job.redirect else ():
            assert job.redirect is not None
            if project not in path.parents:
                raise RecbenchError(
                    f"`writes` names {path}, and the two sides of a pair cannot each have their "
                    f"own. Move it into the project: {refusals.only_landlock(why)}"
                )
            if path in rules.hidden:
                self._allowed.append(Path(job.redirect.target, path.relative_to(project)).parent)
        self._temporary = Path(tempfile.mkdtemp(prefix=""))

    def join(self) -> None:
        sys.addaudithook(self._note_database)
        if self.job.redirect:
            self._restrict([*self._allowed, ROOT, Path(self.job.redirect.target)])

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        __tracebackhide__ = True
        if str(ROOT) not in self.job.sandbox.writes:
            self._restrict(self._allowed)
        yield

    def _restrict(self, allowed: list[Path]) -> None:
        self._confined = True
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = inductor_cache()
        os.environ["TMPDIR"] = tempfile.tempdir = str(self._temporary)
        for kept in self._kept:
            allowed = [one for path in allowed for one in _without(kept, path)]
        linux.restrict_writes([*allowed, self._temporary])

    def _note_database(self, event: str, arguments: tuple[Any, ...]) -> None:
        """SQLite's errors name no file."""
        if event == "sqlite3.connect":
            self._database = Path(os.fsdecode(arguments[0]))

    def advice(self, error: BaseException) -> str | None:
        return refusals.under_landlock(error, self._database, self._why) if self._confined else None

    def close(self) -> None:
        remove_tree(self._temporary)


def _without(kept: Path, folder: Path) -> Iterator[Path]:
    """Yield what `folder` has besides `kept`, since Landlock's rules can only allow."""
    if folder not in kept.parents:
        yield from [folder] if folder != kept else []
        return
    with contextlib.suppress(OSError):
        for child in folder.iterdir():
            yield from () if child.is_symlink() else _without(kept, child)


def make_sandbox(job: Job, folder: Path, always_real: list[Path], new: NewFolders) -> Sandbox:
    """Return the best that this machine has. If that will not do, its `join` raises."""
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
    return Sandbox(job, None if may_write_anywhere else f"{refusal} ({why}). {_ANYWHERE}")


def describe_protection() -> str:
    """Try what `make_sandbox` would, and say what becomes of a script's writes."""
    with tempfile.TemporaryDirectory(prefix="recbench-") as name:
        try:
            view = View(Path(name).resolve() / "view", Rules())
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
