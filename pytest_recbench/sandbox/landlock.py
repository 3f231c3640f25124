"""The sandbox for machines that forbid namespaces.

Explaining a write that the kernel has refused: which path it was, and what to do.
"""

import contextlib
import errno
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError, with_contexts
from pytest_recbench.protocol.launching import Job
from pytest_recbench.sandbox import linux
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.sandbox.rules import (
    ROOT,
    PathRules,
    inductor_cache,
    remove_tree,
)

_TORCH_SAVE = ("torch.serialization", "save")
_MAY_WRITE = (
    "Write to a temporary folder instead. Or, if it may really be overwritten, say so with "
    "`writes: [{path}]`"
)
_IN_A_VIEW = {
    errno.EROFS: f"no overlay could be mounted there. {_MAY_WRITE}",
    errno.EOVERFLOW: f"only root can redirect another owner's or group's file. {_MAY_WRITE}",
    errno.EXDEV: "an overlay cannot do that rename. Use `shutil.move`, which then copies",
    errno.EBUSY: "it is a mount point, as each folder in `writes` is. Empty it, and let it stay",
}


def only_landlock(why: str) -> str:
    return f"this machine cannot redirect writes ({why})"


def in_a_view(error: BaseException) -> str | None:
    for cause in with_contexts(error):
        if isinstance(cause, OSError) and cause.errno in _IN_A_VIEW and (path := _path_of(cause)):
            return _stopped(path, _IN_A_VIEW[cause.errno])
    return None


def under_landlock(error: BaseException, database: Path | None, why: str) -> str:
    """A child process or native code names no path to us, so any failure gets some advice."""
    for cause in with_contexts(error):
        path = None
        if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EXDEV):
            path = _path_of(cause)
        elif type(cause).__module__ == "sqlite3" and "database" in str(cause):
            path = database
        elif isinstance(cause, RuntimeError):
            path = _saved_by_torch(cause)
        if path:
            return _stopped(path, f"{only_landlock(why)}. {_MAY_WRITE}")
    return (
        f"Writes outside `writes` fail here, as {only_landlock(why)}. If this error or the "
        "captured output names a path that was denied, add it to `writes`, if it may really be "
        "overwritten."
    )


def _stopped(path: Path, reason: str) -> str:
    shown = f"{path.absolute()}{'/' * path.is_dir()}"
    return f"The write to {shown} was stopped, as {reason.replace('{path}', shown)}."


def _path_of(error: OSError) -> Path | None:
    name = error.filename2 or error.filename
    return Path(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else None


def _saved_by_torch(error: BaseException) -> Path | None:
    """`torch.save` opens its file in C++, and leaves the path out of its error."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_save = (frame.f_globals.get("__name__"), frame.f_code.co_name) == _TORCH_SAVE
        if is_save and isinstance(name := frame.f_locals.get("f"), str | os.PathLike):
            return Path(name) if Path(name).parent.is_dir() else None
    return None


class LandlockSandbox(Sandbox):
    """Writes fail unless they are allowed. Once a script has begun, that holds for its test too."""

    def __init__(self, job: Job, rules: PathRules, why: str) -> None:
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
                    f"a /. If it is a file, create it first: {only_landlock(why)}"
                )
        theirs = [*rules.hidden, *(path for path, own in rules.real.items() if own != path)]
        for path in theirs if job.redirect else ():
            assert job.redirect is not None
            if project not in path.parents:
                raise RecbenchError(
                    f"`writes` names {path}, and the two sides of a pair cannot each have their "
                    f"own. Move it into the project: {only_landlock(why)}"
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
        return under_landlock(error, self._database, self._why) if self._confined else None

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
