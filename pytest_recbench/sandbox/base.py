"""What a launcher and its ranks ask of a sandbox."""

import contextlib
from collections.abc import Iterator

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import Job


class Sandbox:
    """The launcher makes one for each group, and its ranks inherit it. This one protects nothing.

    A revision's ranks are confined from their start. Other ranks are confined while a script runs,
    so that the test around it keeps its own writes.
    """

    def __init__(self, job: Job, refusal: str | None = None) -> None:
        self.job = job
        self._refusal = refusal

    def join(self) -> None:
        """Called by a new rank, before it has a second thread."""
        if self._refusal:
            raise RecbenchError(self._refusal)

    @contextlib.contextmanager
    def running_script(self) -> Iterator[None]:
        yield

    def before_exit(self) -> None:
        """Called by a rank before its exit handlers, among which may be a script's."""

    def advice(self, error: BaseException) -> str | None:
        """Say what to do about a test's error, if the sandbox may have caused it."""
        return None

    def let_go(self) -> None:
        """Called by a new rank of another group, which has inherited this too."""

    def close(self) -> None:
        """Called by the launcher, once the ranks have ended."""
