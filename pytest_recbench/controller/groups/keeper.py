"""The controller's handle on the process that holds its Monarch job."""

import contextlib
import subprocess
import sys
import tempfile

from pytest_recbench.protocol.keeping import KEEPER_MODULE, RELEASE, Order

_RELEASE_TIMEOUT = 60
_SHOWN_LINES = 12


class KeeperProcess:
    """Starts the job when it is made, without waiting for it."""

    def __init__(self, order: Order) -> None:
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # A session of its own keeps Ctrl-C from ending it before it has released the job.
        self._process = subprocess.Popen(
            [sys.executable, "-m", KEEPER_MODULE],
            cwd=order.folder,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            text=True,
            start_new_session=True,
        )
        self._send(order.model_dump_json())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self, *, release: bool) -> str:
        """With `release`, even a job that was to be kept ends. Returns the keeper's last words."""
        self._send(RELEASE if release else "")
        try:
            self._process.communicate(timeout=_RELEASE_TIMEOUT)
        except subprocess.TimeoutExpired:
            self._process.kill()
        with self._output:
            self._output.seek(0)
            said = "\n".join(self._output.read().splitlines()[-_SHOWN_LINES:])
        # Monarch only logs it when `scancel` fails.
        if self._process.returncode != 0 or "Failed to cancel" in said:
            warning = "recbench: the Monarch job may not have been released; check, and end it."
            print(warning, said, sep="\n", file=sys.stderr)
        return said

    def _send(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # It has ended, and its output says why.
            print(line, file=self._process.stdin, flush=True)
