"""Starting the tests' pytests and launchers by forking processes that have done their imports.

Importing takes most of a short run's time, and the suite makes hundreds of runs. Only the start
differs: each is still a process of its own, with its own ranks. A run starts cold if its variables
or its interpreter could change what importing does, or if it comes from `Project.start`.

Run as a script, this file is one such server. It forks for each request until its stdin closes.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

FREE_TO_DIFFER = ("CUDA_STAND_IN_GPUS", "HOME", "PYTEST_", "PYTHONPATH", "USERPROFILE")
_LARGEST_REQUEST = 2**20
_CLIENT = """
import os, runpy, sys
Forked = runpy.run_path(sys.argv[1])["Forked"]
variables = {"PYTHONPATH": "", **os.environ}
process = Forked(sys.argv[2], sys.argv[3:], os.getcwd(), variables, [sys.stdout, sys.stderr])
sys.exit(process.wait(600))
"""


class Servers:
    """One for pytest itself, and one for the launchers with TorchRec and for those without."""

    def __init__(self, environment, device="cpu"):
        from pytest_recbench.protocol.environment import launcher_environment

        self._environment = environment
        # Not pytest's temporary folder, whose path is too long for a socket's.
        self._folder = tempfile.TemporaryDirectory()
        for_ranks = launcher_environment(environment, device)
        self._device = device
        self._processes = [self._start("pytest", environment), self._start("torch", for_ranks)]
        if device == "cpu":  # CUDA ranks import TorchRec for themselves.
            self._processes.append(self._start("torchrec", for_ranks))

    def _start(self, kind, environment):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{self._folder.name}/{kind}")
            listener.listen()
            return subprocess.Popen(
                [sys.executable, "-u", __file__, kind, self._device, str(listener.fileno())],
                env=environment,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )

    def can_run(self, command, environment):
        differing = dict(environment.items() ^ self._environment.items())
        is_pytest = command[:3] == (sys.executable, "-m", "pytest")
        return is_pytest and all(name.startswith(FREE_TO_DIFFER) for name in differing)

    def start(self, command, *, cwd, env, stdout, stderr):
        return Forked(f"{self._folder.name}/pytest", command[3:], cwd, env, [stdout, stderr])

    @property
    def shell_command(self):
        """What a shell script can run in place of `python -m pytest`."""
        return shlex.join([sys.executable, "-c", _CLIENT, __file__, f"{self._folder.name}/pytest"])

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate(timeout=60)
        self._folder.cleanup()


class Forked:
    """A process that a server has started, with as much of `Popen` as its users need."""

    def __init__(self, address, arguments, cwd, environment, output, fds=()):
        self.returncode = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(600)
        self._socket.connect(address)
        request = json.dumps([list(map(str, arguments)), str(cwd), dict(environment)])
        socket.send_fds(self._socket, [request.encode()], [*(f.fileno() for f in output), *fds])
        self.pid = int(self._socket.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._socket], [], [], timeout)[0]:
            with self._socket:
                self.returncode = int(self._socket.recv(32))
        return self.returncode

    def wait(self, timeout):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def terminate(self, number=signal.SIGTERM):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.terminate(signal.SIGKILL)


def _modules(kind, device):
    from pytest_recbench.controller import rank_manager

    ranks = ["pytest_recbench.launcher.server", "pytest_recbench.rank.main"]
    # Every test file for CUDA imports torch.
    collected = ["torch"] if device == "cuda" else []
    return {
        "pytest": ["pytest", "pytest_recbench.controller.session", *collected],
        "torch": [*ranks, *rank_manager.MEASURING],
        "torchrec": [*ranks, *rank_manager.BUILT_IN],
    }[kind]


def _serve(listener):
    """Returns a request, in the process that is to carry it out. Its parent reports its status."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            request, fds, *_ = socket.recv_fds(client, _LARGEST_REQUEST, 3)
            if not (pid := os.fork()):
                return *json.loads(request), fds
            for fd in fds:
                os.close(fd)
            with contextlib.suppress(OSError):
                client.send(b"%d" % pid)
                client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    os._exit(0)


def _use_warm_launchers(folder, device):
    from pytest_recbench.controller import rank_manager
    from pytest_recbench.launcher.local import LocalHost

    plain_warm_up, plain_prepare = rank_manager.RankManager.warm_up, LocalHost.prepare
    started_with = dict(os.environ)

    def warm_up(manager):
        if manager._files:  # Before collection, it is not known which server has what they need.
            plain_warm_up(manager)

    def fork(kind, command, *, env, stdout, stderr, pass_fds, **_):
        return Forked(f"{folder}/{kind}", command[5:], Path.cwd(), env, [stdout, stderr], pass_fds)

    def prepare(host, runtime):
        changed = dict(runtime.environment.items() ^ started_with.items())
        usual = runtime.device == device and runtime.replace_path and runtime.modules
        with contextlib.ExitStack() as patches:
            if usual and all(name.startswith(FREE_TO_DIFFER) for name in changed):
                kind = "torchrec" if "torchrec" in runtime.modules else "torch"
                patches.enter_context(mock.patch("subprocess.Popen", partial(fork, kind)))
            plain_prepare(host, runtime)

    rank_manager.RankManager.warm_up, LocalHost.prepare = warm_up, prepare


def main(kind, device, listener_fd):
    gc.disable()
    del sys.path[0]
    before, listener = dict(os.environ), socket.socket(fileno=int(listener_fd))
    folder = Path(listener.getsockname()).parent
    for name in _modules(kind, device):
        importlib.import_module(name)
    gc.collect()
    gc.freeze()
    set_by_imports = dict(os.environ.items() - before.items())

    arguments, cwd, environment, fds = _serve(listener)
    for target, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *fds[:2]]):
        os.dup2(fd, target)
        os.close(fd)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(set_by_imports | environment)
    tempfile.tempdir = None
    if kind == "pytest":
        sys.path[:0] = [cwd, *environment["PYTHONPATH"].split(os.pathsep)]
        sys.argv[1:] = arguments
        _use_warm_launchers(folder, device)
        runpy.run_module("pytest", run_name="__main__", alter_sys=True)
    else:
        os.setsid()
        search, _, scratch, rank_main = arguments
        sys.path[:] = json.loads(search)[0]
        sys.modules["pytest_recbench.launcher.server"].main(fds[2], scratch, rank_main)


if __name__ == "__main__":
    main(*sys.argv[1:])
