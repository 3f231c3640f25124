"""The corpus's cases, and which of them can share a pytest run."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import PurePosixPath

from scoring.project import PYTEST, WITHOUT_PLUGIN, corpus_copy, environment

SETS = {"main": "", "held out": "held_out/", "second": "second/", "reported": "reported/"}
FOLDERS = [folder + kind for folder in SETS.values() for kind in ("regressions", "harmless")]


@dataclass(frozen=True)
class Case:
    id: str
    own_run: bool
    optional: bool

    @property
    def file(self):
        return PurePosixPath(self.id.partition("::")[0])

    @property
    def name(self):
        return self.id.rpartition("::")[2].removeprefix("test_")

    @property
    def harmless(self):
        return self.file.parent.name == "harmless"

    @property
    def set(self):
        return next(name for name, folder in reversed(SETS.items()) if self.id.startswith(folder))


def collect(expression):
    with corpus_copy() as project:
        listing = project.parent / "cases.json"
        folders = [folder for folder in FOLDERS if (project / folder).is_dir()]
        options = ["--collect-only", f"--list-cases={listing}", "-k", expression]
        done = subprocess.run(
            [*PYTEST, *WITHOUT_PLUGIN, *options, *folders],
            cwd=project,
            env=environment(),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return [Case(**fields) for fields in json.loads(listing.read_text())]


def into_runs(cases, share):
    shared = [case for case in cases if share and not case.own_run]
    return [shared] * bool(shared) + [[case] for case in cases if case not in shared]
