"""`pytest_recbench.run`, which measures a built-in workload from a script or a notebook."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pytest

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.files import read_file
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.records.results import Report
from pytest_recbench.settings import layers
from pytest_recbench.settings.choices import REGISTERED
from pytest_recbench.settings.configs import read_config
from pytest_recbench.settings.documents import read_document

_SOURCE = "pytest_recbench.run"


def run(**settings: Any) -> Measurement:
    """Measure the workload that these settings describe, on fresh ranks.

    Takes the marker's settings, without sweeps. Nothing is compared or stored. Whatever would fail
    or skip the test raises RecbenchError.
    """
    layer = layers.anchored(layers.parse_layer(settings, _SOURCE), Path.cwd())
    document = {name: value for name, value in settings.items() if name != "config"}
    if isinstance(config := layer.get("config"), Path):
        layer = {**read_config(config).layer, **layer}
        document = {**read_document(config), **document}
    if swept := [name for name, value in layer.items() if isinstance(value, layers.Sweep)]:
        raise RecbenchError(f"{_SOURCE} measures one workload; call it for each {swept[0]}")
    paths = ("data", "trace", "script", "cwd", "writes")
    document |= {"cwd": Path.cwd()} if "command" in layer else {}
    document |= {name: layer[name] for name in paths if name in layer}
    with tempfile.TemporaryDirectory(prefix="recbench-") as name:
        folder = Path(name)
        (folder / "bench_run.json").write_text(json.dumps(document or {"scale": 1}, default=str))
        report = _run_pytest(folder, _plugins(layer.get("model")))
    return report.benchmarks[0].measurement()


def _plugins(model: str | None) -> list[str]:
    """Return the pytest arguments that import the module in which `model` was registered."""
    if model not in REGISTERED:
        return []
    module = REGISTERED[model].__module__
    if module == "__main__":
        raise RecbenchError(
            f"ranks cannot import the model {model!r} from a script or notebook. Register it in a "
            "module, and import that."
        )
    return ["-p", module]


def _run_pytest(folder: Path, plugins: list[str]) -> Report:
    (folder / "pytest.ini").touch()
    command = [sys.executable, "-m", "pytest", "-p", "recbench", *plugins]
    command += ["--recbench-json=report.json", "-q"]
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("PYTEST")
    }
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    # No timeout is needed: pytest bounds each of its own waits, by the `timeout` setting.
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    path = folder / "report.json"
    report = read_file(path) if path.exists() else None
    if isinstance(report, Report):
        errors = [*report.no_result.values(), *(result.error for result in report.benchmarks)]
        if error := next(filter(None, errors), None):
            raise RecbenchError(error)
        if done.returncode == pytest.ExitCode.OK:
            return report
    if done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise RecbenchError('device="cuda" needs a GPU, and this machine has none')
    raise RecbenchError((done.stdout + done.stderr).strip())
