"""Undoing hunks in a private copy of the project."""

import io
import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.protocol.launching import Revert
from pytest_recbench.sandbox.rules import remove_tree


def copy(source: Path, name: str, tree: Path, new_name: str | None = None) -> None:
    """Copy a file, a link or a submodule into the tree, if it exists."""
    if os.path.lexists(source / name) and (target := _within(tree, new_name or name)):
        target.parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir() and not (source / name).is_symlink():
            shutil.copytree(source / name, target, symlinks=True, dirs_exist_ok=True)
        else:
            shutil.copy(source / name, target, follow_symlinks=False)


def revert(tree: Path, original: Path, reverts: Sequence[Revert]) -> None:
    """Put the original's lines, or its whole files, in place of the tree's."""
    by_file = defaultdict(list)
    for one in reverts:
        by_file[one.path, one.old_path].append(one)
    for (name, old_name), hunks in by_file.items():
        if not (path := _within(tree, name)):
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


def _within(tree: Path, name: str) -> Path | None:
    """Return a file's path, unless a link leads out of the tree on the way to it."""
    path = tree / name
    return path if path.parent.resolve().is_relative_to(tree) else None
