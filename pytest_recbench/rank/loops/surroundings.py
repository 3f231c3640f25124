"""Context managers that make a rank look like a fresh torchrun process to a training program."""

import builtins
import contextlib
import inspect
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch.distributed as dist

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.environment import OUR_THREADS_VARIABLE
from pytest_recbench.rank import host
from pytest_recbench.rank.loops.intercepting import intercepting
from pytest_recbench.rank.setup_cost import SetupCost
from pytest_recbench.rank.world import World


@contextlib.contextmanager
def sharing_default_group(world: World, at_own_group: Callable[[], None]) -> Iterator[None]:
    """Make `init_process_group` reuse the rank's default group, and keep that from being destroyed.

    `at_own_group` is called if the program passes `pg_options` or several backends.
    """
    init, destroy = (
        inspect.unwrap(dist.init_process_group),
        inspect.unwrap(dist.destroy_process_group),
    )
    signature = inspect.signature(init)

    def join(_original: object, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        asked = signature.bind(*args, **kwargs).arguments
        _check_group(asked, world)
        if asked.get("pg_options") or "," in (asked.get("backend") or ""):
            at_own_group()

    def leave(original: Callable[[object], None], /, group: object = None) -> None:
        __tracebackhide__ = True
        if group is not None and group is not world.group:
            original(group)

    with intercepting(init, join), intercepting(destroy, leave):
        yield


def _check_group(asked: dict[str, Any], world: World) -> None:
    __tracebackhide__ = True
    for name, actual in (("rank", world.rank), ("world_size", world.size)):
        if asked.get(name, -1) not in (-1, actual):
            raise RecbenchError(
                f"init_process_group got {name}={asked[name]}, and here it is {actual}. Take it "
                f"from the variable {name.upper()}, as under torchrun"
            )
    backend, device = asked.get("backend"), world.device
    # A simulation accepts any backend. The argument may be a list, as in "cpu:gloo,cuda:nccl".
    if (
        backend
        and device.computes_values
        and device.backend not in re.split("[:,]", backend.lower())
    ):
        raise RecbenchError(
            f"init_process_group asks for {backend}, and these are {device.kind} ranks, which use "
            f"{device.backend}. Run on the devices that it is meant for, or let it choose by device"
        )


@contextlib.contextmanager
def working_in(folder: Path | None, variables: Mapping[str, str | None]) -> Iterator[None]:
    """Apply the settings `cwd` and `env`. A variable whose value is None is unset."""
    if folder and not folder.is_dir():
        raise RecbenchError(
            f"cwd: there is no folder {folder}. It is relative to the file that names it"
        )
    if os.environ.get(OUR_THREADS_VARIABLE) in variables:
        variables = {**variables, OUR_THREADS_VARIABLE: None}
    # Restore only these variables. Those that the script sets must stay, since the environment is
    # searched for credentials when the test ends.
    before, earlier = Path.cwd(), {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    os.chdir(folder or before)
    try:
        yield
    finally:
        _set_variables(earlier)
        with contextlib.suppress(OSError):
            os.chdir(before)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


@contextlib.contextmanager
def without_pytests_logging() -> Iterator[None]:
    """Temporarily remove pytest's handlers from the root logger.

    They would make `logging.basicConfig` do nothing, and logging cheaper than in a real run.
    """
    root = logging.getLogger()
    handlers, level = root.handlers, root.level
    root.handlers = []
    root.setLevel(logging.WARNING)
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


@contextlib.contextmanager
def watching_imports(cost: SetupCost, after_library: Callable[[], None]) -> Iterator[None]:
    """Leave the import of libraries out of the set-up's time and memory.

    The launcher may have imported them beforehand, depending on which other tests were selected.
    """
    original, thread, in_library = builtins.__import__, threading.get_ident(), False

    @cache
    def is_library(package: str) -> bool:
        try:
            spec = util.find_spec(package)
        except ValueError:  # It has been imported, and was not made from a file.
            return True
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
        return not any(place and cost.places.holds(Path(place)) for place in places)

    def watched_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        __tracebackhide__ = True
        nonlocal in_library
        if in_library or threading.get_ident() != thread:
            return original(name, globals, locals, fromlist, level)
        package = ((globals or {}).get("__package__") if level else name) or ""
        # Set this first, since `is_library` can import: pathlib's methods do in Python 3.12.3.
        in_library = True
        try:
            if package and is_library(package.partition(".")[0]):
                known, began, held = len(sys.modules), time.monotonic(), host.resident_memory()
                try:
                    return original(name, globals, locals, fromlist, level)
                finally:
                    if len(sys.modules) > known:
                        after_library()
                        cost.leave_out(time.monotonic() - began)
                        cost.library_memory += host.resident_memory() - held
        finally:
            in_library = False
        return original(name, globals, locals, fromlist, level)

    with mock.patch.object(builtins, "__import__", watched_import):
        yield
