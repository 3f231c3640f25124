"""Running a benchmark's script or command, with its sandbox, its folder and its variables."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pytest_recbench import redaction
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.launching import WorldSpec
from pytest_recbench.protocol.measuring import NeedsSandbox
from pytest_recbench.rank import imports
from pytest_recbench.rank.loops.commands.running import supervise
from pytest_recbench.rank.loops.named import StepOn
from pytest_recbench.rank.loops.running import run_loop
from pytest_recbench.rank.loops.scripts import Script
from pytest_recbench.rank.loops.stopping import stopping_on_sigterm
from pytest_recbench.rank.loops.surroundings import working_in
from pytest_recbench.rank.serving import Description, Server
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.settings.values import command_words

ONLY_A_COMMAND = "this test has a call of recbench.command, and must use no other"
_READ_BY_TORCH = re.compile(r"(OMP|MKL|NCCL|GLOO|CUDA|(PY)?TORCH)_")
_READ_AT_THE_START = re.compile(rf"{_READ_BY_TORCH.pattern}|LD_|MALLOC_|PYTHON")
"""The variables that a rank has acted on before its script begins."""


def run_command(
    line: str, step_on: str | None, description: Description, state: TestState
) -> Measurement:
    """Run a line for bash, and measure the processes that train."""
    __tracebackhide__ = True
    words = command_words(line)
    for word in words:  # An absolute path would give the old revision today's file.
        if (moved := imports.on_this_side(path := os.path.expanduser(word))) != path:  # noqa: PTH111
            line = line.replace(word, moved)
    with _surrounded(words, state, is_command=True):
        return supervise(line, step_on, description, state)


def run_script(
    script: Script, step_on: StepOn | None, description: Description, state: TestState
) -> Measurement:
    """Run a script within this rank, which spares it the import of torch.

    If it depends on how its process starts, it is run as a command instead. That is seen from
    `env`, and for a config file, which has no test around it, from what the script does.
    """
    __tracebackhide__ = True
    job, env = state.sandbox.job, state.usage.settings.env or {}
    is_config = state.setup_cost.test_file.suffix != ".py"
    is_here = job.sandbox.command or (
        job.world == WorldSpec() and state.world.platform().hosts == 1
    )
    early = next(filter(_READ_AT_THE_START.match, env), None)
    if early or (is_config and job.sandbox.command):
        if not (is_here and isinstance(step_on, str | None) and description.model is None):
            raise RecbenchError(
                f"env: {early} needs new processes, which rules out a simulation, several hosts, "
                "`model` and a function as `step_on`. Set the variable before you start pytest"
            )
        with _surrounded(script.arguments, state, is_command=True):
            return supervise(script.as_command(state.world.size, env), step_on, description, state)
    if script.path:
        state.setup_cost.places.include(script.path.parent)

    def leave_if(needs_new_processes: bool) -> None:
        __tracebackhide__ = True
        if is_config and is_here and state.world.on_any_rank(needs_new_processes):
            state.link.exchange(NeedsSandbox(command=True))  # It does not return.

    with _surrounded(script.arguments, state, is_command=False):
        before = _read_by_torch()
        return run_loop(
            script.run,
            script.name,
            step_on,
            Server(state, description),
            state,
            at_first_step=lambda: leave_if(_read_by_torch() != before),
            at_own_group=lambda: leave_if(True),
        )


def _read_by_torch() -> Mapping[str, str]:
    return {name: value for name, value in os.environ.items() if _READ_BY_TORCH.match(name)}


@contextlib.contextmanager
def _surrounded(words: Sequence[str], state: TestState, *, is_command: bool) -> Iterator[None]:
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
