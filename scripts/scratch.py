"""A throwaway project for the scripts to run pytest in."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

TIMEOUT = 3600
LONG_SAMPLES = """
from pytest_recbench.controller.trials import log, measured
measured.SAMPLE_BLOCKS, measured.RUNS_PER_BUDGET = {}, 1
log.TrialLog.watches_for_stalls = False
"""


@dataclass(frozen=True)
class Project:
    path: Path

    def run(self, *options, check=True, **environment):
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "recbench", "-Wignore", *options],
            cwd=self.path,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        if check and done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    def commit(self, message):
        identity = ["-c", "user.name=script", "-c", "user.email=script@example.invalid"]
        for command in (
            ["init"],
            ["add", "-A"],
            [*identity, "commit", "--allow-empty", "-m", message],
        ):
            subprocess.run(["git", *command], cwd=self.path, check=True, capture_output=True)


@contextlib.contextmanager
def scratch_project(tests, conftest="", blocks=None):
    """With `blocks`, a sample has that many, and so has many turns."""
    with tempfile.TemporaryDirectory() as name:
        conftest += LONG_SAMPLES.format(blocks) if blocks else ""
        for file, text in (("test_it.py", tests), ("conftest.py", conftest), ("pytest.ini", "")):
            Path(name, file).write_text(text)
        yield Project(Path(name))
