import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support import machines
from support.project import Project, Run, user_environment

from pytest_recbench.sandbox import linux
from pytest_recbench.sandbox.sandboxes import describe_protection

_OURS = {"report.json", "junit.xml", "stdout", "stderr", "baselines", "__pycache__", ".git"}


class Machine:
    """A project, a home and another folder, on one kind of machine from `support.machines`."""

    def __init__(self, kind, warm_servers):
        self.kind = kind
        # Not pytest's temporary folder, which another user cannot enter.
        self.top = Path(tempfile.mkdtemp()).resolve()
        self.top.chmod(0o755)
        self.other, self.home = self.top / "of/root/other", self.top / "home"
        for folder in (self.other, self.home, self.top / "project"):
            folder.mkdir(parents=True)
        environment = user_environment(gpu=False) | {"HOME": str(self.home)}
        self.project = Project(self.top / "project", environment, warm_servers)
        self.project.write("tox.ini", "[pytest]\naddopts = -p recbench -p no:cacheprovider\n")

    def fill(self):
        """Give the project and the other folder the files that `vandal.py` expects."""
        for folder in (self.project.path, self.other):
            for name in ("log", "notes", "old", "doomed", "out/a/result", "checkpoints/last"):
                path = folder / f"{name}.{'pt' if 'last' in name else 'txt'}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text("precious")
            with closing(sqlite3.connect(folder / "runs.db")) as database:
                database.executescript("create table runs (id); insert into runs values (1)")
        self.project.write(".gitignore", "checkpoints/\nout/\nlog.txt\nruns.db\n")

    def files(self):
        paths = (path for path in self.top.rglob("*") if _OURS.isdisjoint(path.parts))
        return {path: path.is_file() and path.read_bytes() for path in paths}

    def command(self, *words):
        if self.kind == "as it is":
            return [sys.executable, *words]
        if self.kind == "ordinary" and os.geteuid() == 0:
            owned = [self.project.path, self.other, self.home]
            subprocess.run(["chown", "-R", f"{machines.USER}:{machines.USER}", *owned], check=True)
        return [sys.executable, machines.__file__, self.kind, sys.executable, *words]

    def run(self, *options):
        reports = ["--recbench-json=report.json", "--junitxml=junit.xml", "--recbench-cpus=2"]
        command = self.command("-m", "pytest", *reports, *options)
        return Run(self.project, *self.project.execute(*command))

    def count(self, *options):
        return self.run("--recbench-gate=counters", *options)


@pytest.fixture
def machine(request, warm_servers):
    kind = getattr(request, "param", "as it is")
    if kind in ("as it is", "ordinary") and "overlays:" not in describe_protection():
        pytest.skip("needs namespaces")
    if kind == "container" and not linux.landlock_version():
        pytest.skip("needs Landlock")
    made = Machine(kind, warm_servers)
    yield made
    shutil.rmtree(made.top)
