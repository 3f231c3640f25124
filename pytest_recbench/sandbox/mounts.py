"""Mounting a view of the file system in which writes go to a temporary layer, through overlayfs."""

import contextlib
import itertools
import os
import stat
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import psutil

from pytest_recbench.sandbox import linux
from pytest_recbench.sandbox.rules import ROOT, PathRules

_OVERLAY_OPTIONS = ("redirect_dir=on", "userxattr")
"""The first lets folders be renamed, and needs root. The second is for a user namespace."""
_MAX_FOLDERS_SEARCHED = 500


class Mounts:
    """Builds the view within `folder`. The calling process must have a mount namespace of its own.

    Private folders are first made read-only, and then covered with overlays. So where no overlay
    can be mounted, a write fails and does no harm.
    """

    def __init__(self, folder: Path) -> None:
        """Prepare the staging folders. Raise OSError if overlays do not work here."""
        linux.mount("", ROOT, flags=linux.MS_REC | linux.MS_SLAVE)
        self._read_only = {
            Path(one.mountpoint): "ro" in one.opts.split(",") or one.fstype == "autofs"
            for one in psutil.disk_partitions(all=True)
        }
        self._root, self._layers = folder / "stage/root", folder / "layers"
        self._numbers = itertools.count()
        self._is_overlay: dict[Path, bool] = {ROOT: False}
        self._root.parent.mkdir()
        linux.mount("tmpfs", self._root.parent, "tmpfs")
        linux.mount("", self._root.parent, flags=linux.MS_UNBINDABLE)
        self._root.mkdir()
        self._layers.mkdir()
        self.in_memory = False
        try:
            self._choose_options()
        except OSError:  # A container's own overlay, or NFS, cannot hold the upper layer.
            linux.mount("tmpfs", self._layers, "tmpfs")
            self.in_memory = True
            self._choose_options()
        linux.make_read_only(self._root)

    def _choose_options(self) -> None:
        """Mount a trial overlay to find the options that work, or raise OSError."""
        (empty := self._layers / "empty").mkdir()
        for self._options in _OVERLAY_OPTIONS:
            _copy_folder(empty, (layer := self._new_layer()) / "upper")
            try:
                return self._overlay(empty, self._root, layer)
            except OSError:
                if self._options == _OVERLAY_OPTIONS[-1]:
                    raise
        return None

    def build(self, rules: PathRules) -> int:
        """Mount the view, and return a file descriptor of its root.

        No path leads to that root. Otherwise, clearing the temporary folder would descend into the
        view and delete real files.
        """
        self._rules = rules
        self._bind(ROOT, ROOT)
        for path in sorted({*rules.private, *rules.real}, key=lambda path: len(path.parts)):
            if path in rules.real:
                self._bind(rules.real[path], path)
            elif not self._is_private(path):
                self._bind(path, path)
                linux.make_read_only(self._inside(path))
                self._cover(path)
        for path in filter(self._is_private, rules.hidden):
            self._inside(path).unlink(missing_ok=True)
        # Through an overlay, a connection would not reach the server that listens on a socket.
        for path in filter(self._is_private, _listening_sockets()):
            with contextlib.suppress(OSError):
                linux.mount(path, self._inside(path), flags=linux.MS_BIND)
        root = os.open(self._root, os.O_RDONLY)
        linux.mount("tmpfs", self._root.parent, "tmpfs")
        return root

    def _inside(self, path: Path) -> Path:
        return self._root / path.relative_to(ROOT)

    def _is_private(self, path: Path) -> bool:
        return next(self._is_overlay[p] for p in (path, *path.parents) if p in self._is_overlay)

    def _bind(self, source: Path, path: Path) -> None:
        if source != path:
            self._inside(path).mkdir(parents=True, exist_ok=True)
        linux.mount(source, self._inside(path), flags=linux.MS_BIND | linux.MS_REC)
        self._is_overlay[path] = False

    def _cover(self, path: Path) -> None:
        """Put overlays on a folder that is read-only so far, and on the mounts within it."""
        below = [one for one in self._read_only if path in one.parents]
        mounts = [one for one in below if not any(parent in below for parent in one.parents)]
        if path in self._rules.real or not os.path.isdir(path):  # noqa: PTH112
            return
        if self._read_only.get(path):
            rest = mounts
        elif self._try_overlay(path):
            rest = mounts
            # The overlay hides these mounts. Bind them again, as some can get no overlay.
            for one in mounts:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    self._bind(one, one)
                    linux.make_read_only(self._inside(one))
        else:
            # In a user namespace, a folder that holds a mount cannot be an overlay's lower layer.
            rest = list(_subfolders(path)) if mounts else []
        for one in rest:
            self._cover(one)

    def _try_overlay(self, path: Path) -> bool:
        layer = self._new_layer()
        try:
            _copy_folder(path, layer / "upper")
            for folder in self._folders_to_precreate(path) if self._options == "userxattr" else ():
                # The folder was already created, or has been removed since it was found.
                with contextlib.suppress(FileExistsError, FileNotFoundError):
                    _copy_folder(folder, layer / "upper" / folder.relative_to(path))
            self._overlay(path, self._inside(path), layer)
        except OSError:
            return False
        self._is_overlay[path] = True
        return True

    def _folders_to_precreate(self, top: Path) -> Iterator[Path]:
        """Yield the folders that lead to where the user may write, parents first.

        In a user namespace the kernel cannot copy up a folder of another user or group, such as
        /var/tmp or /scratch/users, so these are created in the upper layer beforehand.
        """
        known = [path for path in self._rules.private if top in path.parents]
        starts = {top, *known, *(path.parent for path in known)}
        for path in (*known, *(found for start in starts for found in _writable_below(start))):
            yield from (one for one in (*reversed(path.parents), path) if top in one.parents)

    def _new_layer(self) -> Path:
        layer = self._layers / str(next(self._numbers))
        (layer / "work").mkdir(parents=True)
        return layer

    def _overlay(self, lower: Path, target: Path, layer: Path) -> None:
        # No path is spelt out in the options, where a comma or a colon would split it.
        os.chdir(layer)
        fd = os.open(lower, os.O_PATH)
        try:
            options = f"lowerdir=/proc/self/fd/{fd},upperdir=upper,workdir=work,{self._options}"
            linux.mount("overlay", target, "overlay", data=options)
        finally:
            os.close(fd)


def _copy_folder(source: Path, copy: Path) -> None:
    """Make an empty folder with the mode and owner of another."""
    found = source.stat()
    copy.mkdir()
    copy.chmod(stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
    with contextlib.suppress(OSError):  # Only root can.
        os.chown(copy, found.st_uid, found.st_gid)


def _subfolders(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))


def _writable_below(top: Path) -> Iterator[Path]:
    """Yield the writable folders below `top`.

    The search is breadth first, and enters only folders whose owner or group is unmapped in the
    user namespace.
    """
    unmapped = int(Path("/proc/sys/kernel/overflowuid").read_text())
    device, waiting, left = top.stat().st_dev, deque([top]), _MAX_FOLDERS_SEARCHED
    while waiting and left:
        for folder in itertools.islice(_subfolders(waiting.popleft()), left):
            left -= 1
            with contextlib.suppress(OSError):
                found = folder.lstat()
                if found.st_dev == device and unmapped in (found.st_uid, found.st_gid):
                    waiting.append(folder)
                if found.st_dev == device and os.access(folder, os.W_OK):
                    yield folder


def _listening_sockets() -> set[Path]:
    rows = (line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    names = {os.fsdecode(row[7]) for row in rows if len(row) == 8}
    return {Path(os.path.realpath(name)) for name in names if name.startswith("/")}
