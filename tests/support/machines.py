"""Runs a command as on a more restricted machine: `python machines.py KIND COMMAND...`."""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

import pytest_recbench
from pytest_recbench.sandbox import linux

USER = 4321
_UNSHARE = {"x86_64": 272, "aarch64": 97}
_LANDLOCK_CREATE_RULESET = 444


def forbid(*calls):
    """As a container's seccomp profile does."""
    program = [(0x20, 0, 0, 0)]  # Load the call's number.
    for call in calls:
        program += [(0x15, 0, 1, call), (0x06, 0, 0, 0x5_0000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF_0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    assert prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
    assert prctl(22, ctypes.c_long(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0


def become_ordinary():
    """Python may lie in root's home. A mount namespace of this process's own then opens a way."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", Path("/"), flags=linux.MS_REC | linux.MS_PRIVATE)
    needed = [Path(one).resolve() for one in (sys.prefix, sys.base_prefix)]
    needed.append(Path(pytest_recbench.__file__).resolve().parents[1])
    closed = {p for path in needed for p in path.parents if not p.stat().st_mode & 0o001}
    hidden = {path: os.open(path, os.O_PATH) for path in needed if closed & set(path.parents)}
    for folder in closed:
        if closed.isdisjoint(folder.parents):
            linux.mount("tmpfs", folder, "tmpfs", data="mode=755")
    for path in sorted(hidden):
        path.mkdir(parents=True, exist_ok=True)
        linux.mount(f"/proc/self/fd/{hidden[path]}", path, flags=linux.MS_BIND | linux.MS_REC)
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)


if __name__ == "__main__":
    kind, *command = sys.argv[1:]
    if kind == "ordinary" and os.geteuid() == 0:
        become_ordinary()
    elif kind == "container":
        forbid(_UNSHARE[platform.machine()])
    elif kind == "unprotected":
        forbid(_UNSHARE[platform.machine()], _LANDLOCK_CREATE_RULESET)
    os.execv(command[0], command)
