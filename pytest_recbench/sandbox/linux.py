"""The system calls for namespaces, mounts and Landlock, which Python lacks. Each raises OSError."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

CLONE_FS, CLONE_NEWNS, CLONE_NEWUSER = 0x200, 0x2_0000, 0x1000_0000
MS_BIND, MS_REC = 0x1000, 0x4000
MS_UNBINDABLE, MS_PRIVATE, MS_SLAVE = 0x2_0000, 0x4_0000, 0x8_0000

# These have the same numbers on every architecture.
_MOUNT_SETATTR = 442
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1
_CAPABILITY_VERSION_3, _CAP_SYS_CHROOT = 0x2008_0522, 18
_PR_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_OR_MAKE, _REFER, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def unshare(flags: int) -> None:
    _call("unshare", flags)


def setns(fd: int) -> None:
    _call("setns", fd, 0)


def mount(source: Path | str, target: Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    _call("mount", os.fsencode(source), bytes(target), kind.encode(), flags, data.encode())


def make_read_only(path: Path) -> None:
    """Make the mount at `path` and all below it read-only, and keep later mounts out of them."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, MS_PRIVATE, 0)
    _call(
        "syscall",
        _MOUNT_SETATTR,
        _AT_FDCWD,
        bytes(path),
        _AT_RECURSIVE,
        attributes,
        len(attributes),
    )


def keep_only_chroot() -> None:
    """Drop every capability but the one that `chroot` takes."""
    kept = 1 << _CAP_SYS_CHROOT
    header = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def landlock_version() -> int:
    """Return the version of Landlock's interface, or 0 where it is absent or forbidden."""
    try:
        return _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict_writes(allowed: Iterable[Path]) -> None:
    """Permanently deny this thread, and all that it starts, every write outside `allowed`."""
    version = landlock_version()
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _REMOVE_OR_MAKE | (_REFER if version >= 2 else 0)
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0)
    try:
        for path in filter(os.path.exists, allowed):
            fd = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", on_folders if path.is_dir() else on_files, fd)
            _call("syscall", _LANDLOCK_ADD_RULE, ruleset, 1, rule, 0)
            os.close(fd)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
