"""The hooks inside a command's process, which detect its steps and then serve the supervisor."""

import contextlib
import faulthandler
import gc
import mmap
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from pytest_recbench import redaction
from pytest_recbench._compat.distributed import TCPStore
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.process import STACK_SIGNAL
from pytest_recbench.protocol import messages
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.environment import free_port
from pytest_recbench.protocol.output import bounded
from pytest_recbench.rank import host, imports, own_profilers
from pytest_recbench.rank.imports import OpenedFiles
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.rank.loops import surroundings
from pytest_recbench.rank.loops.boundaries import Boundaries
from pytest_recbench.rank.loops.commands.folder import Folder
from pytest_recbench.rank.loops.commands.messages import Assignment, Peers, Training
from pytest_recbench.rank.loops.handover import EnoughSteps, Handover
from pytest_recbench.rank.setup_cost import SetupCost
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.sandbox.base import list_libraries


def redirect_store_ports(folder: Folder) -> None:
    """Remap the port of every later local `TCPStore` to a free one, the same in each process.

    Most commands use a fixed port, such as torchrun's 29500. Candidate and reference are alive
    together, and a real job may be too, so one's ranks could otherwise join another's store.
    """
    original = TCPStore.__init__

    def agreed_port(port: int, proposal: int) -> int:
        with contextlib.suppress(FileExistsError):
            folder.port(port).symlink_to(str(proposal))
        return int(folder.port(port).readlink().name)

    def init(store: TCPStore, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if port and kwargs.get("master_listen_fd") is None:
            with contextlib.suppress(OSError):  # The store is on another machine.
                port = agreed_port(port, free_port(host_name))
        original(store, host_name, port, *args, **kwargs)
        agreed_port(store.port, store.port)  # Map it to itself, as the program may pass it on.

    TCPStore.__init__ = init  # type: ignore[assignment]


class TrainingProcess:
    """Instruments a process of a command once it has imported torch.

    It connects to the supervisor at its first boundary, which launchers and loader workers never
    reach.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._given = given = Assignment.model_validate_json(folder.assignment.read_bytes())
        self._idle_memory = host.resident_memory()
        self._cost = SetupCost(Path(given.project), Path(given.test_file))
        self._cost.places.include(Path(given.cwd))
        self._opened = OpenedFiles(given.job)
        self._boundaries = Boundaries(given.step_on, self._at_boundary)
        self._until_first_step = contextlib.ExitStack()
        self._handover: Handover | None = None
        self._is_stopping = False

    def watch(self) -> None:
        """Put the hooks in place, for as long as the process lives."""
        self._show_stack_on_request()
        self._pass_credentials_on()
        redirect_store_ports(self._folder)
        own_profilers.watch()
        if self._given.job.watches_files:
            self._opened.watch()
        self._boundaries.__enter__()
        os.register_at_fork(after_in_child=self._boundaries.follow_fork)
        self._until_first_step.enter_context(
            surroundings.watching_imports(self._cost, self._boundaries.watch_pipelines)
        )

    def _pass_credentials_on(self) -> None:
        """Pass the supervisor any credentials in environment variables, present or set later."""
        original = os.putenv

        def note(name: str | bytes, value: str | bytes) -> None:
            word = f"{os.fsdecode(name)}={os.fsdecode(value)}"
            if redaction.masked_arguments([word]) != [word]:
                with contextlib.suppress(OSError), self._folder.credentials.open("ab") as file:
                    file.write(os.fsencode(word) + b"\0")

        def putenv(name: Any, value: Any, /) -> None:
            original(name, value)
            note(name, value)

        for name, value in os.environ.items():
            note(name, value)
        os.putenv = putenv

    def _show_stack_on_request(self) -> None:
        file = os.open(self._folder.stack(os.getpid()), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(STACK_SIGNAL, file, all_threads=False)

    def _at_boundary(self) -> None:
        __tracebackhide__ = True
        if self._handover is None:
            self._show_stack_on_request()  # This may be a fork.
            with self._folder.steps(os.getpid()).open("w+b") as file:
                file.truncate(8)
                self._steps = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
            self._handover = Handover(self._serve)
            self._cost.places.waiting_loop = self._handover.waiting_frame
        if not self._handover.pause():
            self._stop(self._handover.error)
        self._steps[0] = self._handover.steps

    def _serve(self, step: Step) -> Measurement:
        __tracebackhide__ = True
        self._channel = Channel(connection := socket.socket(socket.AF_UNIX))
        connection.connect(self._given.address)
        # Import these late, since launchers and loader workers do not need them.
        from pytest_recbench.rank.loops.commands.worlds import TrainingWorld
        from pytest_recbench.rank.loops.running import serve_loop
        from pytest_recbench.rank.serving import Description, StepServer
        from pytest_recbench.rank.state import TestState
        from pytest_recbench.sandbox.base import Sandbox
        from pytest_recbench.settings.vocabulary import Settings, SettingsUsage

        self._until_first_step.close()
        self._cost.end()
        given, (rank, size) = self._given, _rank_and_world_size()
        with self._cost.leaving_out():
            peers = self.exchange(Training(rank=rank, world_size=size))
            assert isinstance(peers, Peers)
            host.other_ranks.update(peers.pids)
            world = TrainingWorld(rank, size, self._folder.store, self._idle_memory)
            list_libraries(self._folder.path.parent)
        state = TestState(
            world,
            self,
            SettingsUsage(Settings()),
            Path(given.project),
            self._cost,
            Sandbox(given.job),
            {},
            given.criteria,
        )
        server = StepServer(state, Description(given.samples, given.cycle, given.workload, None))
        return serve_loop(step, self._boundaries.label, server, state)

    def exchange(self, message: messages.Message) -> messages.Message:
        """Send to the supervisor, and return its next command."""
        while True:
            self._channel.send(message, timeout=None)
            command = self._channel.receive(timeout=None)
            if isinstance(command, messages.Stop):
                raise EnoughSteps
            if not isinstance(command, messages.ListImports):
                return command
            message = self._imports()

    def tell_credentials(self) -> None:
        """Do nothing, since the supervisor reports the credentials of the whole command."""

    def _imports(self) -> messages.Imports:
        given, job = self._given, self._given.job
        found = imports.list_imports(Path(job.project), job.redirect)
        self._opened.add_to(found, Path(given.test_file))
        if job.reference and not job.redirect and sys.prefix != given.prefix:
            found.misplaced.append(f"the command ran {sys.executable}; have it call `python`")
        return found

    def _stop(self, error: BaseException | None) -> NoReturn:
        """Unwind the loop. If it swallows that, or the measuring has failed, exit at once."""
        __tracebackhide__ = True
        if isinstance(error, EnoughSteps) and not self._is_stopping:
            self._is_stopping = True
            gc.freeze()  # Python would spend a second on collecting before it exits.
            raise EnoughSteps
        if error and not self._is_stopping:
            is_ours = isinstance(error, RecbenchError)
            text = str(error) if is_ours else "".join(traceback.format_exception(error))
            with contextlib.suppress(ChannelError):
                self._channel.send(messages.StartFailed(text=bounded(text)))
        os._exit(1)


def _rank_and_world_size() -> tuple[int, int]:
    """Return the rank and the world size. Replicas under torchrun may have no process group."""
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
