"""Running pytest from a command, so that an interrupt leaves neither ranks nor files behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_CLEAN_UP_TIME = 60.0


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder that is removed even on SIGTERM or SIGHUP.

    Within the block, those signals raise KeyboardInterrupt, unless they were being ignored.
    """
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                previous = signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, previous)
        yield Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recbench-")))


def run_pytest(
    command: Sequence[str], log: Path, variables: Mapping[str, str], cwd: Path | None = None
) -> tuple[int, str]:
    """Run a pytest command, and return its exit status and output.

    It runs in its own process session, so that Ctrl-C reaches it exactly once and it can clean up.
    """
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        # No timeout is needed: pytest bounds each of its own waits.
        return process.wait(), log.read_text(errors="replace").strip()
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_CLEAN_UP_TIME)
        process.kill()
