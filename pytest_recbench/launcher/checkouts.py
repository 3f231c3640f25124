"""Temporary checkouts of the project: other revisions, and copies with some hunks undone."""

import contextlib
import io
import itertools
import os
import shutil
import stat
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_recbench import git
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job, Redirect, Revert
from pytest_recbench.protocol.paths import is_data, moved, redirected
from pytest_recbench.sandbox.rules import remove_tree

_CACHES = {"__pycache__", ".pytest_cache"}
_MAX_LINKS = 2000
"""The most entries mirrored for one ignored folder. Beyond it, subfolders are linked whole."""
_MAX_TOP_LEVEL_ENTRIES = 20_000
"""An ignored folder with more direct entries is assumed to be a data set, and is linked whole."""
_FileStamp = tuple[int, int] | None


def copy(source: Path, name: str, tree: Path, new_name: str | None = None) -> None:
    """Copy a file, a link or a submodule into the tree, if it exists."""
    if os.path.lexists(source / name) and (target := _path_within(tree, new_name or name)):
        target.parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir() and not (source / name).is_symlink():
            shutil.copytree(source / name, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source / name, target, follow_symlinks=False)


def revert(tree: Path, original: Path, reverts: Sequence[Revert]) -> None:
    """Undo hunks in `tree`, by restoring their lines or whole files from `original`."""
    by_file = defaultdict(list)
    for one in reverts:
        by_file[one.path, one.old_path].append(one)
    for (name, old_name), hunks in by_file.items():
        if not (path := _path_within(tree, name)):
            continue
        if hunks[0].lines is None:
            remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink(True)
            copy(original, old_name, tree, name)
            continue
        lines, old = (io.BytesIO(p.read_bytes()).readlines() for p in (path, original / old_name))
        for hunk in sorted(hunks, key=lambda one: one.lines or (), reverse=True):
            lines[slice(*hunk.lines or ())] = old[slice(*hunk.old_lines)]
        mode = path.stat().st_mode
        path.unlink()  # It may be read-only.
        path.write_bytes(b"".join(lines))
        path.chmod(mode)


def _path_within(tree: Path, name: str) -> Path | None:
    """Return the file's path in the tree, or None if a symlink on the way leads out of it."""
    path = tree / name
    return path if path.parent.resolve().is_relative_to(tree) else None


class Checkouts:
    """Checks out each revision once, with links to the working tree's data.

    Data, generated modules and built extensions are in no commit, and both sides need them. So a
    checkout has a link to each file that git ignores, and to untracked ones that are neither code
    nor benchmarks. Files that the candidate's tests create or change are left out, so construct
    this before those tests run.
    """

    def __init__(self, folder: Path, project: Path) -> None:
        self._folder, self._project = folder, project
        self._ignored = dict(
            entry for name in git.ignored(project) for entry in _entries(project / name)
        )
        untracked = [entry for name in git.untracked(project) for entry in _entries(project / name)]
        self._ignored |= {path: is_folder for path, is_folder in untracked if is_data(path)}
        self._new_code = [str(p.relative_to(project)) for p, _ in untracked if not is_data(p)]
        self._stamps = {path: _file_stamp(path) for path in self._ignored}
        links = [*filter(Path.is_symlink, self._ignored), *git.links(project)]
        targets = {path.resolve() for path in links if path.is_dir()}
        self._linked = sorted(str(path) for path in targets if not path.is_relative_to(project))
        self._redirects: dict[object, Redirect] = {}
        self._copies: deque[Path] = deque()
        self._numbers = itertools.count()

    def moved_into(self, job: Job) -> Job:
        """Check out the job's revision if needed, and return the job with its paths moved there."""
        # Two sides of one revision need a checkout each only to keep their `writes` apart.
        writer = job.reference if job.sandbox.writes or job.undo else None
        key = (job.revision, writer, job.current_tests, job.sandbox.writes)
        if key not in self._redirects:
            try:
                tree = str(self._check_out(job))
            except OSError as error:
                raise RecbenchError(f"cannot check the project out: {error}") from None
            self._redirects[key] = Redirect(source=job.project, target=tree, linked=self._linked)
        redirect = self._redirects[key]
        job = moved(job, lambda text: redirected(text, redirect))
        Path(job.cwd).mkdir(parents=True, exist_ok=True)
        return job.model_copy(update={"redirect": redirect})

    def _check_out(self, job: Job) -> Path:
        assert job.revision is not None
        assert job.reference is not None
        project = self._project
        tree = self._folder / f"{job.revision[:12]}-{next(self._numbers)}" / project.name
        if job.undo:
            self._copy_candidate(job, tree)
        else:
            git.export(project, git.resolve(project, job.revision), tree)
        git.lay_over(project, tree, job.current_tests.files, job.current_tests.folders)
        written = {Path(name).resolve(): name for name in job.sandbox.writes}
        writable = {path for path in written if project in path.parents}
        for path, is_folder in self._ignored.items():
            if _file_stamp(path) == self._stamps[path]:
                self._link(path, tree, writable, is_folder=is_folder)
        for path in writable if job.shared_folder else ():
            if written[path].endswith("/") or path.is_dir():
                name = path.relative_to(project)
                _move_to(tree / name, Path(job.reference, tree.parent.name, name))
        return tree

    def _copy_candidate(self, job: Job, tree: Path) -> None:
        """Copy the candidate to `tree`, and undo the job's hunks there."""
        assert job.undo is not None
        assert job.revision is not None
        project, original = self._project, self._folder / f"original-{job.revision}"
        self._copies.append(tree.parent)
        if len(self._copies) > 2:  # No run uses more than two copies.
            remove_tree(oldest := self._copies.popleft())
            self._redirects = {
                key: one
                for key, one in self._redirects.items()
                if Path(one.target).parent != oldest
            }
        if job.undo.candidate:
            git.export(project, job.undo.candidate, tree)
        else:
            for name in (*git.tracked(project), *self._new_code):
                copy(project, name, tree)
        if not original.exists():
            git.export(project, job.revision, original)
        revert(tree, original, job.undo.reverts)

    def _link(self, path: Path, tree: Path, writable: set[Path], *, is_folder: bool) -> None:
        """Mirror a path of the working tree in the checkout, as a symlink or a new folder.

        Paths in `writable` are left out: each side must see only what it writes there itself.
        """
        link = tree / path.relative_to(self._project)
        parent_is_real = link.parent.is_dir() and os.path.realpath(link.parent) == str(link.parent)
        if not (parent_is_real and writable.isdisjoint([path, *path.parents])) or os.path.lexists(
            link
        ):
            return
        if is_folder:
            link.mkdir()
        elif any(path in one.parents for one in writable):
            link.mkdir()
            for child in path.iterdir():
                self._link(child, tree, writable, is_folder=False)
        else:
            link.symlink_to(path)


def _entries(top: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each path to mirror, parents first, and whether it becomes a folder or else a link.

    Linking a whole folder would be simpler, but a script could not then clear it.
    """
    waiting, left = deque([top]), _MAX_LINKS
    while waiting:
        path = waiting.popleft()
        if path.name in _CACHES:
            continue
        names = _list_folder(path, _MAX_TOP_LEVEL_ENTRIES if path == top else left)
        yield path, names is not None
        waiting.extend(path / name for name in names or ())
        left -= len(names or ())


def _file_stamp(path: Path) -> _FileStamp:
    """Return a file's size and modification time, or None if it is not a regular file."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((found := path.lstat()).st_mode):
            return found.st_size, found.st_mtime_ns
    return None


def _list_folder(path: Path, limit: int) -> list[str] | None:
    """List a folder's entries, or return None if the path is to be linked whole.

    That applies to a file, a link, a virtual environment, and a folder of over `limit` entries.
    """
    try:
        if limit <= 0 or path.is_symlink() or (path / "pyvenv.cfg").exists():
            return None
        with os.scandir(path) as entries:
            names = [entry.name for entry in itertools.islice(entries, limit + 1)]
        return names if len(names) <= limit else None
    except OSError:
        return None


def _move_to(folder: Path, target: Path) -> None:
    """Move a checkout's folder to a `target` that every host sees, and leave a link to it.

    Every host sees the working tree's folder too, so the two sides are alike.
    """
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copytree(folder, target, dirs_exist_ok=True)
    shutil.rmtree(folder)
    folder.symlink_to(target)
