"""`pytest_recbench.tick`. Training code imports it, so it uses only the standard library."""

from collections.abc import Callable

listeners: list[Callable[[], None]] = []
"""Empty, except on a rank that is measuring a loop."""


def tick() -> None:
    """Mark the end of a step in a loop that recbench is measuring. Otherwise do nothing."""
    __tracebackhide__ = True
    for listener in listeners:
        listener()
