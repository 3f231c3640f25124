"""Running a command for as many steps as the controller wants, and no further."""

import contextlib
import os
import secrets
import socket
import sys
from pathlib import Path

from pytest_recbench import redaction
from pytest_recbench.protocol.channel import decode, encode
from pytest_recbench.protocol.measuring import Finish, Ready, Relay, Relayed
from pytest_recbench.rank.loops.commands.folder import Folder
from pytest_recbench.rank.loops.commands.messages import Assignment
from pytest_recbench.rank.loops.commands.processes import Processes
from pytest_recbench.rank.loops.commands.supervisor import Supervisor
from pytest_recbench.rank.loops.commands.worlds import SupervisorWorld
from pytest_recbench.rank.serving import Description
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.measurement import Measurement

_STARTUP = Path(__file__).with_name("startup") / "sitecustomize.py"


def supervise(
    line: str, step_on: str | None, description: Description, state: TestState
) -> Measurement:
    """Start a shell's line in the working directory, measure its steps, and end all of it."""
    __tracebackhide__ = True
    job, address = state.sandbox.job, f"\0recbench-{secrets.token_hex(16)}"
    assignment = Assignment(
        address=address,
        job=job,
        project=str(state.project),
        cwd=str(Path.cwd()),
        test_file=str(state.setup_cost.test_file),
        prefix=sys.prefix,
        step_on=step_on,
        samples=description.samples,
        cycle=description.cycle,
        workload=description.workload,
        criteria=state.criteria,
    )
    assert isinstance(state.world, SupervisorWorld)
    folder = _prepare(Folder(state.world.folder / "command"), assignment)
    state.setup_cost.end()
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as ending:
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        processes = Processes(line, Path.cwd(), folder)
        supervisor = Supervisor(processes, listener, folder)
        ending.callback(_learn_credentials, folder)
        ending.callback(supervisor.close)
        ending.callback(processes.end)
        replies = supervisor.await_ranks(state.usage.settings.timeout)
        for ready in replies:
            assert isinstance(ready, Ready)
            ready.conditions.settings = state.usage.used()
        while True:
            try:
                command = state.link.exchange(Relayed(replies=list(map(encode, replies))))
            except BaseException:
                supervisor.stop_ranks()
                raise
            if isinstance(command, Finish):
                supervisor.stop_ranks()
                return command.measurement
            assert isinstance(command, Relay)
            replies = supervisor.ask(decode(command.command), command.timeout)


def _learn_credentials(folder: Folder) -> None:
    redaction.learn_arguments(os.fsdecode(folder.credentials.read_bytes()).split("\0"))
    folder.credentials.unlink()


def _prepare(folder: Folder, assignment: Assignment) -> Folder:
    folder.path.mkdir(mode=0o700)
    folder.credentials.touch(mode=0o600)
    (folder.path / _STARTUP.name).symlink_to(_STARTUP)
    folder.assignment.write_text(assignment.model_dump_json(), encoding="utf-8")
    if redirect := assignment.job.redirect:
        folder.redirect.write_text(redirect.model_dump_json(), encoding="utf-8")
    return folder
