"""The entry point of a rank: join the process group, then run pytest for the controller."""

import contextlib
import os
import pkgutil
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_recbench._compat.interpreter import join_threads
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher import process
from pytest_recbench.launcher.process import EXIT_GRACE
from pytest_recbench.protocol import messages
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.environment import free_port, listen
from pytest_recbench.protocol.launching import Spawn
from pytest_recbench.protocol.output import bounded
from pytest_recbench.protocol.paths import coverage_file
from pytest_recbench.rank import imports, pytest_options
from pytest_recbench.rank.hooks import RankPlugin, import_or_diagnose
from pytest_recbench.rank.host import Sharing
from pytest_recbench.sandbox.base import Sandbox, list_libraries

if TYPE_CHECKING:
    from pytest_recbench.rank.world import World


def main(spawn: Spawn, channel: Channel, group_folder: Path, sandbox: Sandbox) -> int:
    """Run one rank, in a process that the launcher has just forked, and return its exit status."""
    job = spawn.job
    try:
        sandbox.join()
        listener = _open_store(spawn, channel)
        os.chdir(job.cwd)
        if job.redirect:
            imports.install(job.redirect)
        sharing = Sharing(spawn, group_folder)
        world = _join_world(spawn, group_folder, listener)
        # Import these after the device is opened, and before a test's set-up time is counted or its
        # warning filters apply.
        process.import_libraries(job.libraries)
    except Exception as error:
        text = str(error) if isinstance(error, RecbenchError) else traceback.format_exc()
        channel.send(messages.StartFailed(text=bounded(text)))
        return 1
    channel.send(messages.Joined())
    if not isinstance(channel.receive(timeout=None), messages.Joined):
        return 0
    folder = group_folder / f"rank{spawn.rank}"
    folder.mkdir()
    pytest_options.separate_coverage(coverage_file(job, group_folder))
    sys.argv[:] = ["pytest", *job.args]
    plugin = RankPlugin(job, channel, world, sharing, sandbox)
    channel.send(messages.Importing(file=""))
    try:
        status = pytest.main(pytest_options.rank_arguments(job, folder), [plugin])
    finally:
        sandbox.before_exit()
    if job.sandbox.script or job.redirect:
        list_libraries(group_folder)
    # Without `writes`, a script's files are discarded, so do not wait for threads that save them.
    if job.sandbox.writes or not job.sandbox.script:
        _let_threads_finish()
    if not plugin.collected:
        text = f"pytest ended with status {int(status)} before collecting; see the captured stderr"
        with contextlib.suppress(ChannelError):
            channel.send(messages.StartFailed(text=text))
    return int(status) if status == pytest.ExitCode.INTERNAL_ERROR else 0


def _let_threads_finish() -> None:
    """Wait up to `EXIT_GRACE` seconds for non-daemon threads."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, EXIT_GRACE)
    with contextlib.suppress(KeyboardInterrupt):
        join_threads()
        signal.setitimer(signal.ITIMER_REAL, 0)


def _open_store(spawn: Spawn, channel: Channel) -> socket.socket | None:
    """On rank 0 of a multi-host group, bind the store's socket and send the controller its port.

    By default torch's store would listen on every interface. This socket is bound to one address.
    """
    if spawn.store is None or spawn.rank != 0:
        return None
    address = spawn.store[0]
    listener, master_port = listen(address), free_port(address)
    os.environ["MASTER_PORT"] = str(master_port)
    channel.send(messages.Listening(store_port=listener.getsockname()[1], master_port=master_port))
    return listener


def _join_world(spawn: Spawn, folder: Path, listener: socket.socket | None) -> "World":
    import_or_diagnose("torch")
    from pytest_recbench.rank import own_profilers

    own_profilers.watch()
    world_class: type[World] = pkgutil.resolve_name(spawn.job.world.name)
    return world_class(spawn, listener or spawn.store or folder)
