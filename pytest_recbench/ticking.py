"""`pytest_recbench.tick`. Training code imports this, so it needs nothing else."""

from collections.abc import Callable

listeners: list[Callable[[], None]] = []
"""Empty, except on a rank that is measuring a loop."""


def tick() -> None:
    """End a step of a loop that recbench is measuring. Elsewhere, nothing."""
    __tracebackhide__ = True
    for listener in listeners:
        listener()
