"""Finding call sites: the line of the user's code, and of a library, on which something happens."""

import inspect
import linecache
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from pytest_recbench._compat.interpreter import frame_of
from pytest_recbench.protocol.paths import PACKAGE_FOLDER, in_project, within_packages
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.records.counts import CONFIG_SUFFIXES, Line, Site
from pytest_recbench.redaction import redact

Place = tuple[str, int]
"""A file as Python names it, and a line number. It is cheaper to make than a `Line`."""
_LONGEST_CODE = 80
_TORCH = Path(torch.__file__).resolve().parent


class Places:
    """Tells the user's files from others, and finds call sites. Create it on the step's thread."""

    def __init__(self, project: Path) -> None:
        self._project = project.resolve()
        self._thread = threading.get_ident()
        self.is_users = cache(self._is_users)
        self._is_library = cache(_is_library)
        self._folders = [self._project]
        self.waiting_loop: Callable[[], FrameType | None] = lambda: None
        """Returns the frame in which the user's loop, if any, is paused between steps."""

    def include(self, folder: Path) -> None:
        """Treat `folder` as the user's code, as for a script outside pytest's root."""
        self._folders.append(folder.resolve())
        self.is_users.cache_clear()

    def _is_users(self, name: str) -> bool:
        return Path(name).is_file() and self.holds(Path(name))

    def holds(self, path: Path) -> bool:
        """Return whether a file or folder is the user's."""
        return path.exists() and any(in_project(path.resolve(), one) for one in self._folders)

    def waiting_frames(self) -> list[FrameType]:
        """Return the user's frames in which a paused loop will resume, outermost first."""
        frames = frames_of_step(self.waiting_loop())
        return [frame for frame in frames if self.is_users(frame.f_code.co_filename)][::-1]

    def here(self) -> tuple[Place | None, Place | None]:
        """Return the user's innermost running line, and the innermost library line below it."""
        # On CUDA the backward pass has its own thread, so read the stack of the step's thread.
        own_thread = threading.get_ident() == self._thread
        library = None
        # A variable that held this very frame would make a cycle, and so keep the step's tensors.
        for frame in frames_of_step(
            inspect.currentframe() if own_thread else frame_of(self._thread)
        ):
            name = frame.f_code.co_filename
            if self.is_users(name):
                return (name, frame.f_lineno), library
            if library is None and self._is_library(name):
                library = (name, frame.f_lineno)
        return None, library

    def line(self, place: Place | None) -> Line | None:
        """Convert a place to a `Line`, with a relative path and its redacted source text."""
        if place is None:
            return None
        name, number = place
        path = Path(name).resolve()
        if self.is_users(name):
            file = os.path.relpath(path, self._project)
        else:
            file = within_packages(name) or name
        # A config file stands in for its test's code, and may hold a script's arguments.
        text = "" if path.suffix in CONFIG_SUFFIXES else linecache.getline(name, number)
        code = redact(text.strip())[:_LONGEST_CODE]
        return Line(file=file, number=number, code=code)


def _is_library(name: str) -> bool:
    path = Path(name).resolve()
    is_torch_or_recbench = path.is_relative_to(_TORCH) or path.is_relative_to(PACKAGE_FOLDER)
    return bool(within_packages(str(path))) and not is_torch_or_recbench


def run_steps(step: Step, steps: int) -> None:
    """Call the step `steps` times. Searches for a call site stop at this function's frame.

    Outer frames, such as the test's call of `recbench`, are not part of the step.
    """
    __tracebackhide__ = True
    for _ in range(steps):
        step()


def frames_of_step(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, stopping before `run_steps`."""
    while frame is not None and frame.f_code is not run_steps.__code__:
        yield frame
        frame = frame.f_back


class SiteTally:
    """One counter's totals by call site and part."""

    def __init__(self) -> None:
        self._totals: dict[tuple[Place | None, Place | None], Counter[str]] = defaultdict(Counter)

    def add(self, line: Place | None, part: str, amount: int, library: Place | None = None) -> None:
        # Work without a line is kept too, or else a line that later wraps it would be blamed.
        self._totals[line, library][part] += amount

    def sites(self, places: Places, steps: int) -> list[Site]:
        """Return the totals as `Site`s, per step."""
        return [
            Site(
                line=places.line(line),
                library=places.line(library),
                parts={part: total / steps for part, total in (+parts).items()},
            )
            for (line, library), parts in self._totals.items()
            if +parts
        ]
