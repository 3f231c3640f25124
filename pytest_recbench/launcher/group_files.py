"""The temporary folders and the sandbox of each group that a launcher has."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pytest_recbench.protocol.launching import Spawn
from pytest_recbench.protocol.paths import coverage_file, shared_folder
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.sandbox.bytecode import compile_libraries
from pytest_recbench.sandbox.rules import NewFolders, remove_tree
from pytest_recbench.sandbox.sandboxes import make_sandbox


@dataclass(frozen=True)
class _Group:
    folder: Path
    shared: Path
    sandbox: Sandbox


class GroupFiles:
    """Makes them for a group's first rank on this host, and removes them after its last."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._groups: dict[int, _Group] = {}
        self._new_folders = NewFolders()
        self._references: set[str] = set()

    def open(self, spawn: Spawn) -> tuple[Path, Sandbox]:
        if spawn.group not in self._groups:
            job, folder = spawn.job, self._scratch / f"group{spawn.group}"
            folder.mkdir(parents=True, exist_ok=True)
            shared = shared_folder(spawn, folder)
            with contextlib.suppress(OSError):  # Each rank tries again, and reports it.
                shared.mkdir(mode=0o700, exist_ok=True)
            # A revision's other tests write to its checkout, and to the temporary folder.
            always_real = [folder if job.sandbox.script else self._scratch]
            always_real += [shared.resolve()] if shared.is_dir() else []
            view = self._scratch / f"view{spawn.group}"
            sandbox = make_sandbox(job, view, always_real, self._new_folders)
            self._groups[spawn.group] = _Group(folder, shared, sandbox)
            self._references |= {job.reference} if job.reference else set()
        group = self._groups[spawn.group]
        return group.folder, group.sandbox

    def close_others(self, number: int) -> None:
        """In a new rank, let go of what it has inherited from other groups."""
        for other in self._groups.keys() - {number}:
            self._groups[other].sandbox.let_go()

    def release(self, number: int) -> None:
        if (group := self._groups.pop(number, None)) is None:
            return
        job = group.sandbox.job
        group.sandbox.close()
        if (data := coverage_file(job, group.folder)) and job.coverage_file and not job.redirect:
            for file in group.folder.glob(f"{data.name}.*"):
                shutil.move(file, Path(job.coverage_file).with_name(file.name))
        compile_libraries(group.folder)
        remove_tree(group.folder)
        remove_tree(group.shared)

    def close(self) -> None:
        self._new_folders.remove_empty()
        for name in filter(os.path.exists, self._references):
            remove_tree(Path(name))
