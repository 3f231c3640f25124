"""A user's project, driven through real pytest processes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest

TIMEOUT = 600
SUPPORT = Path(__file__).parent
_start_cold = partial(subprocess.Popen, stdin=subprocess.DEVNULL)


def user_environment(gpu):
    """This process's variables, changed so that pytest runs as a user's: with this plugin alone."""
    unset = ("CI", "PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE")  # each run starts many processes
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in unset and not name.startswith("PYTEST_XDIST")
    }
    if not gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "",
        "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads spin while it is imported
        "COLUMNS": "200",
        "PY_COLORS": "0",
    }


class Run:
    """What one pytest process printed and reported."""

    def __init__(self, project, status, text=""):
        self.project = project
        self.status = status
        self.text = text
        report, junit = project.path / "report.json", project.path / "junit.xml"
        self.report = json.loads(report.read_text()) if report.exists() else {"benchmarks": []}
        self.results = {b["id"].partition("::")[2]: b for b in self.report["benchmarks"]}
        self.outcomes, self.messages = {}, {}
        for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
            problems = [child for child in case if child.tag in ("failure", "error", "skipped")]
            name = case.get("name")
            self.outcomes[name] = "passed"
            if problems:
                xfailed = problems[0].get("type") == "pytest.xfail"
                self.outcomes[name] = "xfailed" if xfailed else problems[0].tag
                self.messages[name] = problems[0].text or problems[0].get("message")

    def verdicts(self):
        return {name: result["verdict"] for name, result in self.results.items()}

    def groups(self):
        """Return how many groups of ranks it started. The run needs `-v`."""
        return int(re.search(r"time in (\d+) group", self.text)[1])

    def value(self, test, metric):
        return self.results[test]["metrics"][metric]["value"]

    def part(self, test, metric, part):
        return self.results[test]["metrics"][metric]["parts"].get(part, 0)

    def unstable(self):
        return {
            name: result["unstable"] for name, result in self.results.items() if result["unstable"]
        }

    def assert_ending(self, test, outcome, text):
        assert self.outcomes[test] == outcome, (test, self.outcomes[test])
        assert text in self.messages[test], (test, self.messages[test])

    def assert_endings(self, endings):
        """Each test passed, unless its outcome and part of its message are given."""
        assert self.messages.keys() == endings.keys(), self.messages
        for test, (outcome, text) in endings.items():
            self.assert_ending(test, outcome, text)

    def __repr__(self):
        return self.text


class Project:
    """A folder to run pytest in. Only a project that belongs to one test has a `pytester`."""

    def __init__(self, path, environment, warm_servers, pytester=None):
        self.path = path
        self.environment = environment
        self.warm_servers = warm_servers
        """None makes every run start cold."""
        self.pytester = pytester
        self.copy(SUPPORT / "virtual_time.py")
        self.copy(SUPPORT / "quick_start.py")
        self.write("tox.ini", "[pytest]\naddopts = -p recbench -p quick_start\n")

    def copy(self, file, name=""):
        return Path(shutil.copy(file, self.path / name))

    def continue_from(self, run):
        """Takes the files that a shared run left, to change them without disturbing other tests."""
        compiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(run.project.path, self.path, ignore=compiled, dirs_exist_ok=True)

    @contextlib.contextmanager
    def entered(self):
        """Gives this process the project's folder and variables, for commands that run in it."""
        variables = mock.patch.dict(os.environ, dict(self.environment), clear=True)
        with variables, pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path)
            yield

    def read(self, name):
        return (self.path / name).read_text()

    def write(self, name, source):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        # Python would take a file rewritten within the second, at the same size, for the old one.
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*"):
            cached.unlink()
        return path

    def run(self, *args, python=sys.executable):
        for name in ("report.json", "junit.xml"):
            (self.path / name).unlink(missing_ok=True)
        reports = ["--recbench-json=report.json", "--junitxml=junit.xml"]
        return Run(self, *self.execute(python, "-m", "pytest", *reports, *args))

    def importing_environment(self):
        """The environment, with the project's own modules importable from any folder."""
        folders = filter(None, [str(self.path), self.environment.get("PYTHONPATH")])
        return {**self.environment, "PYTHONPATH": os.pathsep.join(folders)}

    def execute(self, *command):
        """Returns the exit status and the output."""
        # Files, since a pipe would stay open for as long as any process that the run left behind.
        with (self.path / "stdout").open("w") as out, (self.path / "stderr").open("w") as err:
            environment, start = self.importing_environment(), _start_cold
            if self.warm_servers and self.warm_servers.can_run(command, environment):
                start = self.warm_servers.start
            process = start(command, cwd=self.path, env=environment, stdout=out, stderr=err)
            try:
                status = process.wait(TIMEOUT)
            finally:
                process.kill()
        output = self.read("stdout") + self.read("stderr")
        print("running:", *command)
        print(output)
        return status, output

    def start(self, *args, **options):
        command = [sys.executable, "-m", "pytest", *args]
        options.setdefault("env", self.environment)
        return subprocess.Popen(command, cwd=self.path, stdin=subprocess.DEVNULL, **options)

    def outcome(self, process):
        """Of a process from `start`, which has ended."""
        return Run(self, process.returncode)

    def git(self, *args, cwd="."):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, "-c", "protocol.file.allow=always", *args]
        done = subprocess.run(
            command,
            cwd=self.path / cwd,
            env=self.environment,
            check=True,
            capture_output=True,
            text=True,
            timeout=60,
        )
        return done.stdout

    def commit(self):
        if not (self.path / ".git").exists():
            self.git("init", "-q")
            ignored = "__pycache__\n.pytest_cache\nreport.json\njunit.xml\nstdout\nstderr\n"
            (self.path / ".git/info/exclude").write_text(ignored)
        self.git("add", "-A")
        self.git("commit", "-qm", "Change", "--allow-empty")

    def baselines(self):
        files = self.path.glob("baselines/*/*.json")
        return {str(path.relative_to(self.path)): path.read_text() for path in files}


def wait_for(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
