"""`recbench init -- COMMAND`: a benchmark of that command, and a first try of it."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.files import read_file
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import Report
from pytest_recbench.redaction import masked_arguments
from pytest_recbench.report.wording import printable
from pytest_recbench.settings.values import command_words
from pytest_recbench.settings.vocabulary import validate
from pytest_recbench.units import plural

NAME = "bench_train.yaml"


def as_yaml(words: Sequence[str]) -> str:
    """Return the benchmark's file. A single word is a whole line for bash."""
    line = validate("command", words[0] if len(words) == 1 else list(words), "recbench init")
    parts = command_words(line)
    pairs = zip(parts, masked_arguments(parts), strict=True)
    if any(word != masked and "$" not in word for word, masked in pairs):
        raise RecbenchError(
            f"the command seems to hold a credential, and {NAME} is to be committed. Pass it in a "
            "variable, and put the whole command in single quotes"
        )
    settings = {"command": line, "cwd": "."}
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=float("inf"))


def try_out(path: Path) -> Platform | None:
    """Count its steps once, and say how that went. Returns what it has trained on."""
    print(f"trying {path.name} ...", flush=True)
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder:
        file = Path(folder, "report.json")
        options = ["-q", "--recbench-gate=counters", f"--recbench-json={file}"]
        # No timeout of ours: pytest bounds each of its own waits, by the `timeout` setting.
        done = subprocess.run(
            [sys.executable, "-m", "pytest", path.name, *options],
            cwd=path.parent,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        report = read_file(file) if file.exists() else None
    if not (isinstance(report, Report) and report.benchmarks):
        print(done.stdout)
        print(f"It did not reach its steps. Mend {path.name}, try `pytest {path.name}`, and then")
        print("run `recbench init` for the workflow.")
        return None
    result = report.benchmarks[0]
    ranks = plural(result.world_size, result.platform.device_type.noun)
    print(printable(f"it trains on {ranks}, and a step ends with {result.step_ends_with}"))
    return result.platform
