"""The job supervisor, which runs a command and relays messages to and from its ranks."""

import contextlib
import os
import secrets
import select
import socket
import struct
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NoReturn

from pytest_recbench import redaction
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.process import describe_exit
from pytest_recbench.protocol.channel import Channel, ChannelError, decode, encode
from pytest_recbench.protocol.measuring import Finish, Ready, Relay, Relayed
from pytest_recbench.protocol.messages import Message, StartFailed, Stop
from pytest_recbench.rank.loops.boundaries import NAME_THE_STEP
from pytest_recbench.rank.loops.commands.folder import Folder
from pytest_recbench.rank.loops.commands.messages import Assignment, Peers, Training
from pytest_recbench.rank.loops.commands.processes import Processes
from pytest_recbench.rank.loops.commands.worlds import SupervisorWorld
from pytest_recbench.rank.loops.running import loop_ended
from pytest_recbench.rank.reporting import Scrubber
from pytest_recbench.rank.serving import Description
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.units import name_ranks

_POLL_INTERVAL = 0.1
_PEER_CREDENTIALS = struct.Struct("3i")
_NEVER_ATTACHED = (
    "No Python process of it has imported torch with recbench attached. It must train on this "
    "machine, in Python 3.10 or later, and with its variables passed on: not through ssh, srun, "
    "docker or `env -i`"
)
_STARTUP = Path(__file__).with_name("startup") / "sitecustomize.py"


class Supervisor:
    """Waits for a command's ranks to connect, and then forwards the controller's commands."""

    def __init__(self, processes: Processes, listener: socket.socket, folder: Folder) -> None:
        self._processes, self._listener, self._folder = processes, listener, folder
        self._channels: dict[int, Channel] = {}
        self._pids: dict[int, int] = {}

    def await_ranks(self, timeout: float) -> list[Message]:
        """Return each rank's `Ready`, once all have ended a step."""
        deadline, size = time.monotonic() + timeout, None
        while len(self._channels) != size:
            if self._has_pending_connection(_POLL_INTERVAL):
                size = self._admit(timeout) or size
            elif self._folder.refusal.exists():
                raise RecbenchError(
                    f"the command runs {self._folder.refusal.read_text(encoding='utf-8')}. "
                    "Install pytest-recbench in that environment"
                )
            elif (status := self._processes.status()) is not None:
                advice = None if status else self._why_no_step()
                self._fail(f"the command {describe_exit(status)} before a step was seen", advice)
            elif time.monotonic() > deadline:
                late = set(range(size or 0)) - self._channels.keys()
                who = f"{name_ranks(late)} of {size}" if late else "the command"
                self._hang(f"{who} ended no step in {timeout:g} s", self._why_no_step())
        self._folder.training.touch()
        return self.ask(Peers(pids=list(self._pids.values())), timeout)

    def _has_pending_connection(self, timeout: float) -> bool:
        poller = select.poll()
        poller.register(self._listener, select.POLLIN)
        return bool(poller.poll(1000 * timeout))

    def _admit(self, timeout: float) -> int | None:
        """Accept a rank's connection, and return the world size that it reports, or None."""
        connection, _ = self._listener.accept()
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
        pid, user, _ = _PEER_CREDENTIALS.unpack(peer)
        if user != os.geteuid():  # An abstract socket has no permissions.
            connection.close()
            return None
        try:
            hello = _raise_if_failed((channel := Channel(connection)).receive(timeout))
        except ChannelError:
            return None  # Its death will end the command.
        assert isinstance(hello, Training)
        if hello.rank in self._channels or self._folder.training.exists():
            raise RecbenchError(
                "the command trains in processes that share no process group. It must run one job"
            )
        self._channels[hello.rank], self._pids[hello.rank] = channel, pid
        return hello.world_size

    def ask(self, command: Message, timeout: float) -> list[Message]:
        """Send a command to every rank, and return the replies in rank order."""
        if self._has_pending_connection(0):
            self._admit(timeout)  # This raises, since all ranks are already connected.
        # Repeated each time, since resuming a paused side also wakes its shells.
        self._processes.hold_shells(self._pids.values())
        deadline, replies = time.monotonic() + timeout, dict[int, Message]()
        waiting = {channel.fileno(): rank for rank, channel in self._channels.items()}
        poller = select.poll()
        for fd in waiting:
            poller.register(fd, select.POLLIN)
        self._tell(command)
        while waiting:
            if not (ready := poller.poll(1000 * max(0, deadline - time.monotonic()))):
                self._hang(f"{name_ranks(waiting.values())} made no progress for {timeout:.0f} s")
            arrived = {}
            for fd, _ in ready:
                poller.unregister(fd)
                rank = waiting.pop(fd)
                try:
                    arrived[rank] = self._channels[rank].receive(timeout)
                except ChannelError:
                    self._raise_for_lost_rank(rank, deadline)
            replies |= {rank: _raise_if_failed(reply) for rank, reply in arrived.items()}
        return [replies[rank] for rank in sorted(replies)]

    def stop_ranks(self) -> None:
        """Tell the ranks, which are paused between steps, to unwind their loops and exit."""
        self._processes.let_ranks_end_first(self._pids.values(), lambda: self._tell(Stop()))

    def _tell(self, message: Message) -> None:
        for channel in self._channels.values():
            with contextlib.suppress(ChannelError):  # The wait for its reply notices.
                channel.send(message)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _raise_for_lost_rank(self, rank: int, deadline: float) -> NoReturn:
        """Raise the error for a disconnected rank. If its job exits with 0, its loop just ended."""
        self.close()
        while (status := self._processes.status_of_job(self._pids[rank])) is None:
            if time.monotonic() > deadline:
                self._hang(f"rank {rank} has ended, and what started it has not")
            time.sleep(_POLL_INTERVAL)
        if status:
            self._fail(f"rank {rank} has ended, and the command {describe_exit(status)}")
        steps = int.from_bytes(self._folder.steps(self._pids[rank]).read_bytes(), sys.byteorder)
        raise loop_ended("the command's loop", steps)

    def _why_no_step(self) -> str:
        if not any(self._folder.path.glob("stack*")):
            return _NEVER_ATTACHED
        return f"If it does train, its steps were not seen on a main thread. {NAME_THE_STEP}"

    def _fail(self, what: str, advice: str | None = None) -> NoReturn:
        error = self._processes.first_error()
        cause = f": {Scrubber(None).message(error)}" if error else ""
        raise RecbenchError(f"{what}{cause}\n\n{advice or 'See its captured output'}.")

    def _hang(self, what: str, advice: str | None = None) -> NoReturn:
        ranks = {pid: rank for rank, pid in self._pids.items()}
        places = defaultdict(list)
        for pid, stack in self._processes.stacks().items():
            if pid in ranks or not self._folder.training.exists():
                places[stack].append(f"rank {ranks[pid]}" if pid in ranks else f"process {pid}")
        blocks = [f"{', '.join(names)}:\n{stack}" for stack, names in places.items()]
        blocks.append("If it is only slow, raise the `timeout` setting.")
        raise RecbenchError("\n\n".join([what, *blocks, *([f"{advice}."] if advice else [])]))


def _raise_if_failed(reply: Message) -> Message:
    if isinstance(reply, StartFailed):
        raise RecbenchError(Scrubber(None).message(reply.text))
    return reply


def supervise(
    line: str, step_on: str | None, description: Description, state: TestState
) -> Measurement:
    """Run a bash command line in the working directory, measure it, and end all its processes."""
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
