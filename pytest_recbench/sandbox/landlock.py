"""The sandbox for machines that forbid namespaces."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job
from pytest_recbench.sandbox import linux, refusals
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.sandbox.rules import (
    ROOT,
    Rules,
    inductor_cache,
    remove_tree,
)


class LandlockSandbox(Sandbox):
    """Writes fail unless they are allowed. Once a script has begun, that holds for its test too."""

    def __init__(self, job: Job, rules: Rules, why: str) -> None:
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
                    f"a /. If it is a file, create it first: {refusals.only_landlock(why)}"
                )
        theirs = [*rules.hidden, *(path for path, own in rules.real.items() if own != path)]
        for path in theirs if job.redirect else ():
            assert job.redirect is not None
            if project not in path.parents:
                raise RecbenchError(
                    f"`writes` names {path}, and the two sides of a pair cannot each have their "
                    f"own. Move it into the project: {refusals.only_landlock(why)}"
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
        return refusals.under_landlock(error, self._database, self._why) if self._confined else None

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
