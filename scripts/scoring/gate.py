"""The modes that put cases through the plugin, with its defaults."""

import json
import re
import subprocess

from scratch import Project

from scoring import diffs
from scoring.project import PYTEST, RANKS, corpus_copy, environment

OPTIONS = {
    "counters": ["--recbench-gate=counters"],
    "paired": ["--recbench-against=HEAD", "--recbench-culprits=off"],
    "stored": [],
}


def run(mode, cases, folder):
    """Leaves each pytest run's report and terminal output in the folder."""
    arguments = [*OPTIONS[mode], *(case.id for case in cases)]
    with corpus_copy() as project:
        changed = diffs.write_base(project, [case.file for case in cases])
        Project(project).commit("Take the switches out")
        if mode != "paired":
            _pytest(project, folder / "update", "--recbench-update", *arguments)
            Project(project).commit("Record baselines")
        for path, text in changed.items():
            path.write_text(text)
        _pytest(project, folder / "check", *arguments)


def _pytest(project, stem, *arguments):
    options = [f"--recbench-cpus={RANKS}", f"--recbench-json={stem}.json", "-rfE"]
    with stem.with_suffix(".txt").open("w") as output:
        subprocess.run(
            [*PYTEST, *options, *arguments],
            cwd=project,
            env=environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=""),
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def read(mode, cases, folder):
    """Each case's result in the report, plus `failed`. A case that broke has None."""
    results, output = _results(folder / "check.json"), (folder / "check.txt").read_text()
    # Without a baseline a harmless change would pass, and yet nothing was checked.
    comparable = results if mode == "paired" else _results(folder / "update.json")
    outcomes = dict.fromkeys(case.id for case in cases)
    for test in outcomes.keys() & results.keys() & comparable.keys():
        failed = re.search(rf"^FAILED {re.escape(test)}( |$)", output, re.MULTILINE)
        outcomes[test] = {**results[test], "failed": bool(failed)}
    return outcomes


def _results(path):
    benchmarks = json.loads(path.read_text())["benchmarks"] if path.exists() else []
    return {result["id"]: result for result in benchmarks if result["complete"]}
