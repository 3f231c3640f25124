"""Running a benchmark's script or command, in its sandbox, working directory and environment.

A Python script runs inside the rank where it can. A command runs under a job supervisor.
"""

import contextlib
import os
import re
import runpy
import shlex
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from pytest_recbench import redaction
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.environment import OUR_THREADS_VARIABLE, rank_environment
from pytest_recbench.protocol.launching import WorldSpec
from pytest_recbench.protocol.measuring import NeedsSandbox
from pytest_recbench.rank import imports
from pytest_recbench.rank.loops.boundaries import StepOn
from pytest_recbench.rank.loops.commands.supervisor import supervise
from pytest_recbench.rank.loops.handover import stopping_on_sigterm
from pytest_recbench.rank.loops.intercepting import intercepting
from pytest_recbench.rank.loops.running import run_loop
from pytest_recbench.rank.loops.surroundings import working_in
from pytest_recbench.rank.serving import Description, StepServer
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.settings.values import command_words
from pytest_recbench.settings.vocabulary import Settings

_EXAMPLE = 'recbench.script("train.py", "--epochs", "100")'
_AS_A_COMMAND = "`command`, in place of `script`, as you would type it"
_MASTER = ("127.0.0.1", 29500)
ONLY_A_COMMAND = "this test has a call of recbench.command, and must use no other"
_READ_BY_TORCH = re.compile(r"(OMP|MKL|NCCL|GLOO|CUDA|(PY)?TORCH)_")
_READ_AT_THE_START = re.compile(rf"{_READ_BY_TORCH.pattern}|LD_|MALLOC_|PYTHON")
"""Environment variables that a rank has already read by the time its script begins."""


@dataclass(frozen=True)
class Script:
    """A file or a module, with its arguments."""

    name: str
    path: Path | None
    """None for a module."""
    arguments: list[str]

    @classmethod
    def of(cls, command: Sequence[object], folder: Path) -> "Script":
        """Parse `file args...` or `-m module args...`. The file is relative to `folder`."""
        if odd := [word for word in command if isinstance(word, list | tuple | dict | None)]:
            raise RecbenchError(f"{odd[0]!r} is no argument; give them one by one: {_EXAMPLE}")
        first, *rest = map(str, command)
        if first == "-m":
            if not rest:
                raise RecbenchError('"-m" needs the name of a module after it')
            return cls(rest[0], None, rest[1:])
        path = Path(imports.on_this_side(str(folder / Path(first).expanduser())))
        if not path.is_file():
            hint = f"; give each argument on its own: {_EXAMPLE}" if " " in first else ""
            raise RecbenchError(
                f"there is no script {path}. Its path is relative to the file that names it{hint}"
            )
        if _is_for_a_shell(path):
            raise RecbenchError(f"{path.name} is no Python script. Run it with {_AS_A_COMMAND}")
        return cls(path.name, path.resolve(), rest)

    @classmethod
    def of_settings(cls, settings: Settings) -> "Script":
        if (path := settings.script) is None:
            raise RecbenchError(f"name the script, as in {_EXAMPLE}, or by the setting `script`")
        # The setting is resolved as a path, so `-m package.module` arrives with a folder prefix.
        module = re.fullmatch(r"-m\s+(\S+)\s*", path.name)
        has_arguments = re.search(r"\.py\s|\s--?\w|/-m\s", str(path))
        if has_arguments and not (module or path.is_file()):
            raise RecbenchError(
                "`script` names a file, or a module after -m, and no more. Put its arguments in "
                '`args`, as in args: [--epochs, "100"]'
            )
        words = ["-m", module[1]] if module else [path]
        return cls.of([*words, *(settings.args or ())], Path.cwd())

    def run(self) -> None:
        """Run the script as `python` would: as `__main__`, with its folder first on `sys.path`."""
        __tracebackhide__ = True
        folder = self.path.parent if self.path else Path.cwd()
        with (
            mock.patch.object(sys, "argv", [self.name, *self.arguments]),
            mock.patch.object(sys, "path", [str(folder), *sys.path]),
            intercepting(vars(torch.multiprocessing)["start_processes"], self._refuse_to_spawn),
        ):
            if self.path:
                # Avoid runpy: its frames have no file, so `inspect.stack` searches all modules.
                main = ModuleType("__main__")
                vars(main).update(__file__=str(self.path), __cached__=None)
                code = compile(self.path.read_bytes(), self.path, "exec", dont_inherit=True)
                sys.argv[0], replaced = str(self.path), sys.modules["__main__"]
                sys.modules["__main__"] = main
                try:
                    exec(code, vars(main))
                finally:
                    sys.modules["__main__"] = replaced
            elif util.find_spec(self.name):
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                raise RecbenchError(f"there is no module {self.name} to run from {folder}")

    def as_command(self, ranks: int, given: Container[str]) -> str:
        """Return bash code that starts the ranks as torchrun would, keeping `given` variables."""
        program = [str(self.path)] if self.path else ["-m", self.name]
        threads = {name: "1" for name in [os.environ.get(OUR_THREADS_VARIABLE)] if name}
        lines = ["trap 'exit 1' USR1"]
        for rank in range(ranks):
            variables = threads | rank_environment(rank, ranks, 1, _MASTER, "recbench")
            words = [f"{name}={value}" for name, value in variables.items() if name not in given]
            words.append(shlex.join(["python", *program, *self.arguments]))
            lines.append(f"{' '.join(words)} || kill -USR1 $$ &")
        return "\n".join([*lines, "wait"])

    def _refuse_to_spawn(self, *_: object, **__: object) -> None:
        __tracebackhide__ = True
        raise RecbenchError(f"{self.name} starts its own ranks. Run it with {_AS_A_COMMAND}")


def _is_for_a_shell(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".sh" or bool(re.match(rb"#!.*sh\b", file.readline(200)))


def run_command(
    line: str, step_on: str | None, description: Description, state: TestState
) -> Measurement:
    """Run a line for bash, and measure the processes that train."""
    __tracebackhide__ = True
    words, line = command_words(line), with_paths_on_this_side(line)
    with _program_context(words, state, is_command=True):
        return supervise(line, step_on, description, state)


def with_paths_on_this_side(line: str) -> str:
    """Move each word of a command that is an absolute path in the project to this side's tree."""
    for word in command_words(line):
        if (moved := imports.on_this_side(path := os.path.expanduser(word))) != path:  # noqa: PTH111
            whole_word = rf"(?<![\w./-]){re.escape(word)}(?![\w./-])"
            line = re.sub(whole_word, moved.replace("\\", r"\\"), line)
    return line


def run_script(
    script: Script, step_on: StepOn | None, description: Description, state: TestState
) -> Measurement:
    """Run a script and measure its loop, inside this rank if possible to avoid reimporting torch.

    It runs as a command instead if `env` sets a variable that is read at start-up. A config file's
    benchmark has no test around it, so it is also rerun as a command if the script changes one of
    torch's variables, or asks for a default process group with other options.
    """
    __tracebackhide__ = True
    job, env = state.sandbox.job, state.usage.settings.env or {}
    is_config = state.setup_cost.test_file.suffix != ".py"
    can_run_as_command = job.sandbox.command or (
        job.world == WorldSpec() and state.world.platform().hosts == 1
    )
    early = next(filter(_READ_AT_THE_START.match, env), None)
    if early or (is_config and job.sandbox.command):
        if not (
            can_run_as_command and isinstance(step_on, str | None) and description.model is None
        ):
            raise RecbenchError(
                f"env: {early} needs new processes, which rules out a simulation, several hosts, "
                "`model` and a function as `step_on`. Set the variable before you start pytest"
            )
        with _program_context(script.arguments, state, is_command=True):
            return supervise(script.as_command(state.world.size, env), step_on, description, state)
    if script.path:
        state.setup_cost.places.include(script.path.parent)

    def relaunch_as_command_if(needs_new_processes: bool) -> None:
        __tracebackhide__ = True
        if is_config and can_run_as_command and state.world.on_any_rank(needs_new_processes):
            state.link.exchange(NeedsSandbox(command=True))  # It does not return.

    with _program_context(script.arguments, state, is_command=False):
        before = _read_by_torch()
        return run_loop(
            script.run,
            script.name,
            step_on,
            StepServer(state, description),
            state,
            at_first_step=lambda: relaunch_as_command_if(_read_by_torch() != before),
            at_own_group=lambda: relaunch_as_command_if(True),
        )


def _read_by_torch() -> Mapping[str, str]:
    return {name: value for name, value in os.environ.items() if _READ_BY_TORCH.match(name)}


@contextlib.contextmanager
def _program_context(words: Sequence[str], state: TestState, *, is_command: bool) -> Iterator[None]:
    """Enter the program's sandbox, working directory and environment, and mask its credentials.

    If the rank was not started for this kind of program, ask the controller to launch it again.
    """
    __tracebackhide__ = True
    redaction.learn_arguments(words)
    state.link.tell_credentials()
    started_for, cwd = state.sandbox.job.sandbox, state.usage.settings.cwd
    if started_for.command and not is_command:
        raise RecbenchError(ONLY_A_COMMAND)
    if not started_for.script or started_for.command != is_command:
        state.link.exchange(NeedsSandbox(command=is_command))  # It does not return.
    with (
        stopping_on_sigterm(),
        state.sandbox.running_script(),
        working_in(cwd and Path(imports.on_this_side(str(cwd))), state.usage.view.env or {}),
    ):
        yield
