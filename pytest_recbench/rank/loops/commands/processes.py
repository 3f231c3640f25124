"""Starting a command, capturing its output, and pausing or ending its processes."""

import codecs
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import psutil

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.process import EXIT_GRACE, STACK_SIGNAL
from pytest_recbench.protocol.environment import OUR_THREADS_VARIABLE
from pytest_recbench.protocol.output import BoundedText
from pytest_recbench.rank.loops.commands.folder import VARIABLE, Folder

_NOT_INHERITED = ("PYTEST_CURRENT_TEST", "PYTEST_VERSION", OUR_THREADS_VARIABLE)
_ERROR_LINE = re.compile(
    r"^(?:\[\w+\]: ?)?((?:[\w.]*(?:Error|Exception)|[\w./-]+: error|bash): .*"
    r"|.*: (?:can't open file|No module named) .*)$",
    re.MULTILINE,
)
_SHELLS = ("bash", "dash", "sh", "zsh")
_FRAMES_SHOWN = 8
_POLL_INTERVAL = 0.01


class Processes:
    """The process tree of a command. This process adopts orphans, so none can escape it."""

    def __init__(self, line: str, cwd: Path, folder: Folder) -> None:
        self._folder = folder
        self._earlier = set(psutil.Process().children(recursive=True))
        self._output, self._forwards_output = BoundedText(), True
        self._shells: set[psutil.Process] = set()
        self._jobs: dict[int, int] = {}
        try:
            self._shell = subprocess.Popen(
                ["bash", "-c", line],
                cwd=cwd,
                env=_environment(os.environ, folder),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        except OSError as error:
            raise RecbenchError(f"cannot start the command with bash: {error}") from None
        self._listener = threading.Thread(target=self._pass_output_on, daemon=True)
        self._listener.start()

    def _pass_output_on(self) -> None:
        assert self._shell.stdout is not None
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while data := os.read(self._shell.stdout.fileno(), 2**16):
            if self._forwards_output:
                self._output.add(decoder.decode(data))
                os.write(1, data)

    def status(self) -> int | None:
        """Return the command's exit status, or None while it runs.

        After a status of 0, it counts as running until its background processes have ended too.
        """
        status = self._shell.poll()
        return None if status == 0 and self._alive() else status

    def hold_shells(self, pids: Collection[int]) -> None:
        """SIGSTOP the shells above these ranks, so that they run no further line if a loop ends.

        A stopped shell does not reap its child, so `status_of_job` can read the zombie's exit
        status.
        """
        for pid in set(pids) - self._jobs.keys():
            own = set(self._alive())
            with contextlib.suppress(psutil.Error):
                rank = psutil.Process(pid)
                line = [rank, *(one for one in rank.parents() if one in own)]
                shells = [one for one in line if Path(one.exe()).name in _SHELLS]
                self._shells.update(shells)
                self._jobs[pid] = line[line.index(shells[0]) - 1 if shells else -1].pid
        _signal(self._shells, signal.SIGSTOP)

    def status_of_job(self, rank: int) -> int | None:
        """Return the exit status of the job that holds the process id `rank`, or None if it runs.

        The job is the child of the nearest shell above that process, such as torchrun.
        """
        try:
            stat = Path(f"/proc/{self._jobs[rank]}/stat").read_bytes()
        except (KeyError, OSError):
            return self.status()
        state, *_, status = stat.rpartition(b")")[2].split()
        return os.waitstatus_to_exitcode(int(status)) if state == b"Z" else None

    def first_error(self) -> str | None:
        """Return the first output line that looks like an error. Later ones follow from it."""
        self._listener.join(1.0)
        match = _ERROR_LINE.search(self._output.take())
        return match[1].strip() if match else None

    def stacks(self) -> dict[int, str]:
        """Return the innermost frames of each process that has imported torch, by its id."""
        watched = [one for one in self._alive() if self._folder.stack(one.pid).exists()]
        _signal(watched, STACK_SIGNAL)
        files = {one.pid: self._folder.stack(one.pid) for one in watched}
        _wait(lambda: all(file.stat().st_size for file in files.values()), 1.0)
        time.sleep(0.1)  # A stack is written in many small pieces.
        return {
            pid: "\n".join(file.read_text(errors="replace").splitlines()[_FRAMES_SHOWN:0:-1])
            for pid, file in files.items()
        }

    def let_ranks_end_first(self, pids: Collection[int], tell_them: Callable[[], None]) -> None:
        """Pause the ranks' ancestors, call `tell_them`, and wait for the ranks to exit.

        Otherwise a launcher would restart the ranks, or a shell would go on to its next line.
        """
        self._forwards_output = False
        ranks = [one for one in self._alive() if one.pid in pids]
        above: set[psutil.Process] = set()
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                above.update(rank.parents())
        _signal(above.intersection(self._alive()).difference(ranks), signal.SIGSTOP)
        tell_them()
        _wait(lambda: not any(map(_is_alive, ranks)), EXIT_GRACE)

    def end(self) -> None:
        """End what is left: by SIGTERM, and after a while by SIGKILL."""
        self._forwards_output = False
        _signal(self._alive(), signal.SIGTERM, signal.SIGCONT)
        _wait(lambda: not self._alive(), EXIT_GRACE)
        _signal(self._alive(), signal.SIGKILL)
        self._shell.poll()

    def _alive(self) -> list[psutil.Process]:
        every = psutil.Process().children(recursive=True)
        return [one for one in every if one not in self._earlier and _is_alive(one)]


def _environment(own: Mapping[str, str], folder: Folder) -> dict[str, str]:
    """Return the user's environment, with our hook and this side's `python` first on the paths."""
    unset = (*_NOT_INHERITED, own.get(OUR_THREADS_VARIABLE))
    environment = {name: value for name, value in own.items() if name not in unset}
    for name, first in (("PATH", Path(sys.executable).parent), ("PYTHONPATH", folder.path)):
        environment[name] = os.pathsep.join(filter(None, [str(first), own.get(name)]))
    # Unbuffered output is not lost when a process is killed, just as in a terminal.
    return {"PYTHONUNBUFFERED": "1", **environment, VARIABLE: str(folder.path)}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _signal(processes: Collection[psutil.Process], *numbers: int) -> None:
    for number in numbers:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def _wait(done: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not done() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
