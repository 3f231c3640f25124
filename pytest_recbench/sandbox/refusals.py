"""Explaining a write that the kernel has refused: which path it was, and what to do."""

import errno
import os
import traceback
from pathlib import Path

from pytest_recbench.errors import with_contexts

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
