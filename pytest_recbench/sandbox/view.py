"""A private view of the file system, in namespaces that a group's ranks on one host share."""

import contextlib
import os
import shutil
import signal
import socket
from collections.abc import Iterable
from pathlib import Path

from pytest_recbench.errors import RecbenchError
from pytest_recbench.sandbox import linux
from pytest_recbench.sandbox.mounts import Mounts
from pytest_recbench.sandbox.rules import PathRules, remove_tree

_MOUNT_TIMEOUT = 60.0
_ON_DISK, _IN_MEMORY, _UNAVAILABLE, _FAILED = b"d", b"m", b"u", b"f"
_known_to_exist: set[Path] = set()
"""The files to copy out that have existed. If the view lacks one, a script has deleted it."""


class UnavailableError(RecbenchError):
    """This machine forbids namespaces or overlays."""


class View:
    """A root folder in which writes to private paths go to overlays.

    A short-lived child process mounts it, and this object's file descriptors keep it alive. A
    process that has joined the namespaces still sees the real files, until it calls `enter`.
    """

    def __init__(self, folder: Path, rules: PathRules) -> None:
        self._folder, self._rules = folder, rules
        self._fds: list[int] = []
        """The descriptors of the view's root, the real root, and the namespaces, in that order."""
        folder.mkdir()
        self._made_at = folder.stat().st_ctime_ns
        # SQLite keeps committed data in a second file.
        self._to_copy_out = [path for one in rules.copied_out for path in (one, Path(f"{one}-wal"))]
        _known_to_exist.update(filter(Path.exists, self._to_copy_out))
        parent_end, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (child := os.fork()):
            try:
                self._build(child_end)
            finally:
                os._exit(0)
        child_end.close()
        try:
            with parent_end:
                parent_end.settimeout(_MOUNT_TIMEOUT)
                reply, self._fds, _, _ = socket.recv_fds(parent_end, 4096, 4)
            os.waitpid(child, 0)
        except TimeoutError:
            os.kill(child, signal.SIGKILL)
            reply = _FAILED + b"a mounted file system does not answer. See which one `df` hangs on"
        outcome, reason = reply[:1], os.fsdecode(reply[1:])
        self.in_memory = outcome == _IN_MEMORY
        """Whether writes go to memory, because the temporary folder cannot hold an overlay."""
        if not self._fds:
            remove_tree(folder)
            if outcome == _FAILED:
                raise RecbenchError(f"cannot mount a private view of the files: {reason}")
            raise UnavailableError(reason or "the process that asked for namespaces was killed")
        for fd in self._fds:
            os.set_inheritable(fd, False)

    def _build(self, parent: socket.socket) -> None:
        """In the child, mount the view, and send the parent its descriptors or the error."""
        outcome, doing = _UNAVAILABLE, "namespaces"
        try:
            namespaces = _unshare()
            doing = "overlays"
            mounts = Mounts(self._folder)
            os.chroot("/")
            outcome, doing = _FAILED, "mount"
            paths = ["/", *(f"/proc/self/ns/{name}" for name in namespaces)]
            fds = [mounts.build(self._rules), *(os.open(path, os.O_RDONLY) for path in paths)]
            socket.send_fds(parent, [_IN_MEMORY if mounts.in_memory else _ON_DISK], fds)
        except OSError as error:
            parent.send(outcome + os.fsencode(f"{doing}: {error.strerror} {error.filename or ''}"))

    def join(self) -> None:
        """Move this process into the namespaces. It must have a single thread."""
        for fd in self._fds[2:]:
            linux.setns(fd)
        self.leave(Path("/"))
        if os.geteuid():
            linux.keep_only_chroot()

    def enter(self, cwd: Path) -> None:
        """Make the view the root of every thread of this process, and of all that they start."""
        _change_root(self._fds[0], cwd)

    def leave(self, cwd: Path) -> None:
        """Give the calling thread the real files back. Other threads and children stay inside."""
        linux.unshare(linux.CLONE_FS)
        _change_root(self._fds[1], cwd)

    def close(self) -> None:
        """Copy out what is to persist, and discard the rest. The ranks must have ended."""
        try:
            for path in self._to_copy_out:
                self._copy_out(path)
        finally:
            # Remove the layers first, or unmounting would flush them to the disk.
            remove_tree(self._folder / "layers")
            self.release()
            remove_tree(self._folder)

    def _inside(self, path: Path) -> Path:
        return Path(f"/proc/self/fd/{self._fds[0]}{path}")

    def _copy_out(self, path: Path) -> None:
        """Apply the creation, change or deletion of a path in the view to the real path."""
        written = self._inside(path)
        if not written.exists():
            if path in _known_to_exist:
                path.unlink(missing_ok=True)
        elif written.is_dir():
            shutil.copytree(written, path, symlinks=True, dirs_exist_ok=True)
        elif (changed_at := written.stat().st_ctime_ns) >= self._made_at and not (
            path.exists() and path.stat().st_ctime_ns == changed_at
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
            shutil.copy2(written, temporary)
            temporary.replace(path)
            _known_to_exist.add(path)

    def check_still_there(self, folders: Iterable[Path]) -> None:
        """Raise if a writable folder was removed after mounting, as writes cannot reach it."""
        for path in filter(self._rules.real.__contains__, folders):
            source = self._rules.real[path]
            if not (source.exists() and source.samefile(self._inside(path))):
                raise RecbenchError(
                    f"{source} was removed before the script began, so its writes cannot reach it. "
                    "Empty the folder, and let it stay"
                )

    def release(self) -> None:
        """Stop this process from keeping the namespaces alive."""
        while self._fds:
            os.close(self._fds.pop())


def _change_root(fd: int, cwd: Path) -> None:
    os.fchdir(fd)
    os.chroot(".")
    os.chdir(cwd)


def _unshare() -> list[str]:
    """Enter a new mount namespace, and a user namespace if that is needed for permission.

    Return the names of the new namespaces, in the order in which to join them.
    """
    with contextlib.suppress(PermissionError):
        linux.unshare(linux.CLONE_NEWNS)
        return ["mnt"]
    user, group = os.geteuid(), os.getegid()
    linux.unshare(linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return ["user", "mnt"]
