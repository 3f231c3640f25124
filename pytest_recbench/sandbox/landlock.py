"""The Landlock sandbox, for machines that forbid namespaces, and advice on denied writes.

The advice names the path and the fix, for both this sandbox and the overlay one.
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
_WRITES_ADVICE = (
    "Write to a temporary folder instead. Or, if it may really be overwritten, say so with "
    "`writes: [{path}]`"
)
_OVERLAY_ADVICE = {
    errno.EROFS: f"no overlay could be mounted there. {_WRITES_ADVICE}",
    errno.EOVERFLOW: f"only root can redirect another owner's or group's file. {_WRITES_ADVICE}",
    errno.EXDEV: "an overlay cannot do that rename. Use `shutil.move`, which then copies",
    errno.EBUSY: "it is a mount point, as each folder in `writes` is. Empty it, and let it stay",
}


def only_landlock(why: str) -> str:
    """Return the clause that says why overlays are unavailable."""
    return f"this machine cannot redirect writes ({why})"


def in_a_view(error: BaseException) -> str | None:
    """Return advice for an error that the overlay sandbox caused, or None for any other."""
    for cause in with_contexts(error):
        if (
            isinstance(cause, OSError)
            and cause.errno in _OVERLAY_ADVICE
            and (path := _path_of(cause))
        ):
            return _denied_write_message(path, _OVERLAY_ADVICE[cause.errno])
    return None


def under_landlock(error: BaseException, database: Path | None, why: str) -> str:
    """Return advice for an error that was raised under Landlock.

    Child processes and native code report no path, so an error without one gets general advice.
    """
    for cause in with_contexts(error):
        path = None
        if isinstance(cause, OSError) and cause.errno in (errno.EACCES, errno.EXDEV):
            path = _path_of(cause)
        elif type(cause).__module__ == "sqlite3" and "database" in str(cause):
            path = database
        elif isinstance(cause, RuntimeError):
            path = _saved_by_torch(cause)
        if path:
            return _denied_write_message(path, f"{only_landlock(why)}. {_WRITES_ADVICE}")
    return (
        f"Writes outside `writes` fail here, as {only_landlock(why)}. If this error or the "
        "captured output names a path that was denied, add it to `writes`, if it may really be "
        "overwritten."
    )


def _denied_write_message(path: Path, reason: str) -> str:
    shown = f"{path.absolute()}{'/' * path.is_dir()}"
    return f"The write to {shown} was stopped, as {reason.replace('{path}', shown)}."


def _path_of(error: OSError) -> Path | None:
    name = error.filename2 or error.filename
    return Path(os.fsdecode(name)) if isinstance(name, str | bytes | os.PathLike) else None


def _saved_by_torch(error: BaseException) -> Path | None:
    """Return the path of a failed `torch.save`, from its frame: the C++ error leaves it out."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_save = (frame.f_globals.get("__name__"), frame.f_code.co_name) == _TORCH_SAVE
        if is_save and isinstance(name := frame.f_locals.get("f"), str | os.PathLike):
            return Path(name) if Path(name).parent.is_dir() else None
    return None


class LandlockSandbox(Sandbox):
    """Denies writes outside the allowed paths. Once a script starts, its test stays confined."""

    def __init__(self, job: Job, rules: PathRules, why: str) -> None:
        super().__init__(job)
        self._why = why
        self._allowed = [own for path, own in rules.real.items() if own == path]
        self._allowed += rules.copied_out
        self._confined = job.redirect is not None
        self._database: Path | None = None
        project = Path(job.project).resolve()
        self._protected = {project, *(map(Path, job.redirect.linked) if job.redirect else ())}
        self._protected &= set(rules.private)
        for path in rules.copied_out:
            if not path.exists():
                raise RecbenchError(
                    f"`writes` names {path}, which does not exist. If it is a folder, end it with "
                    f"a /. If it is a file, create it first: {only_landlock(why)}"
                )
        per_side = [*rules.hidden, *(path for path, own in rules.real.items() if own != path)]
        for path in per_side if job.redirect else ():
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
        for protected in self._protected:
            allowed = [one for path in allowed for one in _paths_except(protected, path)]
        linux.restrict_writes([*allowed, self._temporary])

    def _note_database(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Remember the last SQLite database that was opened, since SQLite's errors name no file."""
        if event == "sqlite3.connect":
            self._database = Path(os.fsdecode(arguments[0]))

    def advice(self, error: BaseException) -> str | None:
        return under_landlock(error, self._database, self._why) if self._confined else None

    def close(self) -> None:
        remove_tree(self._temporary)


def _paths_except(protected: Path, folder: Path) -> Iterator[Path]:
    """Yield paths that cover `folder` except for `protected`, as Landlock has no deny rules."""
    if folder not in protected.parents:
        yield from [folder] if folder != protected else []
        return
    with contextlib.suppress(OSError):
        for child in folder.iterdir():
            yield from () if child.is_symlink() else _paths_except(protected, child)
