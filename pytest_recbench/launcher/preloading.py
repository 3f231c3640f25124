"""Importing libraries in the launcher, so that ranks are forked with them."""

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator

from pytest_recbench._compat.interpreter import disown_finalizers

_NEVER = 10**9

preload_errors: dict[str, str] = {}
"""Ranks read this: importing a half-loaded extension a second time can crash, or mislead."""


@contextlib.contextmanager
def _collecting_young_objects() -> Iterator[None]:
    """This costs next to nothing, and keeps the collector's list in the order of memory.

    After imports with no collection at all, the first full one scrambles that order, and every
    later one takes half as long again as it does in a real job.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], _NEVER)
    gc.enable()
    try:
        yield
    finally:
        gc.disable()
        gc.set_threshold(*thresholds)


def import_libraries(modules: list[str]) -> None:
    """A failure is kept for the first test that needs that library."""
    for name in modules:
        package = name.partition(".")[0]
        if package not in preload_errors:
            try:
                importlib.import_module(name)
            except Exception as error:
                preload_errors[package] = f"{type(error).__name__}: {error}"


def preload(modules: list[str]) -> None:
    loaded = len(sys.modules)
    with _collecting_young_objects():
        import_libraries(modules)
    # Otherwise every rank would end by unregistering each of torch's operators.
    disown_finalizers()
    if len(sys.modules) > loaded:
        # The collector spaces its full runs by how many objects the last one found alive.
        gc.unfreeze()
        gc.collect()
