"""`recbench init`: write a project's CI workflow and settings, and a benchmark if it has none.

`recbench init -- COMMAND` also writes a benchmark of that command, and tries it once.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

import yaml

from pytest_recbench import git
from pytest_recbench.child_pytest import run_pytest, scratch_folder
from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.paths import PACKAGE_FOLDER
from pytest_recbench.records.files import read_bytes, read_file
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import Report
from pytest_recbench.redaction import masked_arguments
from pytest_recbench.report.wording import printable
from pytest_recbench.settings.configs import looks_like_config
from pytest_recbench.settings.documents import read_document
from pytest_recbench.settings.values import command_words
from pytest_recbench.settings.vocabulary import validate
from pytest_recbench.units import plural

NAME = "bench_train.yaml"
_BENCHMARK = '''\
"""A first benchmark. Put your own model, batch and training step in place of these."""

import torch
from torch.nn.parallel import DistributedDataParallel

BATCH_SIZE = 256


def test_training_step(recbench):
    # This runs on every rank, in a process group that is already set up.
    torch.manual_seed(0)
    layers = [torch.nn.Linear(128, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).to(recbench.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    features = torch.randn(BATCH_SIZE, 128, device=recbench.device)

    def step():
        optimizer.zero_grad()
        model(features).square().mean().backward()
        optimizer.step()

    recbench(step, samples=BATCH_SIZE)
'''
_WORKFLOW = """\
name: benchmarks
on: [pull_request, merge_group]
permissions: {{contents: read, pull-requests: write}}
concurrency: {{group: "${{{{ github.workflow }}}}-${{{{ github.ref }}}}", cancel-in-progress: true}}
jobs:
  benchmarks:
    runs-on: {runner}
    steps:
      - uses: actions/checkout@v5
      - uses: {action}
        with: {inputs}
"""
_BENCHMARK_FILES = ("bench_*.yaml", "bench_*.yml", "bench_*.json", "test_*.py", "*_test.py")
_TAKES_THE_FIXTURE = re.compile(rb"def test\w*\([^)]*\brecbench\b")
_LOCAL_ACTION = ".github/actions/recbench"
# Each file that can configure pytest, and the heading with which it does.
_CONFIGS = {
    **dict.fromkeys(["pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"], b""),
    "pyproject.toml": b"[tool.pytest",
    "tox.ini": b"[pytest]",
    "setup.cfg": b"[tool:pytest]",
}


def as_yaml(words: Sequence[str]) -> str:
    """Return the config file that benchmarks a command. A single word is taken as a bash line."""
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
    """Run the benchmark with counters only, print the outcome, and return its platform or None."""
    print(f"trying {path.name} ...", flush=True)
    with scratch_folder() as folder:
        file = folder / "report.json"
        options = ["-q", "--recbench-gate=counters", f"--recbench-json={file}"]
        command = [sys.executable, "-m", "pytest", path.name, *options]
        _, output = run_pytest(command, folder / "output", {}, cwd=path.parent)
        report = read_file(file) if file.exists() else None
    if not (isinstance(report, Report) and report.benchmarks):
        print(output)
        print(f"It did not reach its steps. Fix {path.name}, try `pytest {path.name}`, and then")
        print("run `recbench init` for the workflow.")
        return None
    result = report.benchmarks[0]
    ranks = plural(result.world_size, result.platform.device_type.noun)
    print(printable(f"it trains on {ranks}, and a step ends with {result.step_ends_with}"))
    return result.platform


def run(folder: Path, command: Sequence[str]) -> int:
    devices, runner = ["--recbench-cpus", "2"], "ubuntu-latest"
    if command:
        if not _create(folder / NAME, as_yaml(command)):
            raise RecbenchError(f"{NAME} exists. Put the command in it, or rename it")
        print(f"wrote {NAME}")
        if not (platform := try_out(folder / NAME)):
            return 1
        if platform.device_type.accelerator:
            devices, runner = ["--gpus", str(platform.world_size)], "[self-hosted, gpu]"
    root = _project_root(folder)
    targets = _benchmarks_in(root)
    arguments = shlex.join([*(targets or ["benchmarks/"]), *devices])
    files = {} if targets else {"benchmarks/test_training_step.py": _BENCHMARK}
    files |= dict(_workflow_files(arguments, runner))
    settings = {
        "pythonpath": ["src", "."] if (root / "src").is_dir() else ["."],
        "recbench_settings": ["tolerance=5%", "budget=20"],
    }
    config = _existing_config(root)
    if config is None:
        files["pytest.ini"] = "[pytest]\n" + _as_ini(settings)
    for name, text in files.items():
        written = _create(root / name, text)
        shown = os.path.relpath(root / name, folder)
        print(printable(f"wrote {shown}" if written else f"kept {shown}, which exists"))
    if config and b"recbench_settings" not in config.read_bytes():
        as_toml = "".join(f"{key} = {json.dumps(values)}\n" for key, values in settings.items())
        print(
            f"\n{config.name} configures pytest, and was left as it is. Add to it what it lacks:\n"
        )
        print(as_toml if config.suffix == ".toml" else _as_ini(settings), end="")
    print(printable(f"\nTry it with: pytest {arguments}"))
    return 0


def _project_root(folder: Path) -> Path:
    """Return the repository's root, the only place where GitHub finds workflows, else `folder`."""
    try:
        return git.repository_root(folder)
    except RecbenchError:
        return folder


def _benchmarks_in(root: Path) -> list[str]:
    """List the project's benchmarks: by their folder if that is named for them, else by file."""
    targets = []
    for folder, inner, names in os.walk(root):
        here = Path(folder)
        inner[:] = sorted(n for n in inner if n[0] != "." and not _is_installed(here / n))
        for name in sorted(names):
            if any(map(Path(name).match, _BENCHMARK_FILES)) and _is_benchmark(here / name):
                path = (here / name).relative_to(root)
                homes = [f"{one}/" for one in path.parents if one.name.startswith("bench")]
                targets.append(homes[-1] if homes else str(path))
    return list(dict.fromkeys(targets))


def _is_installed(folder: Path) -> bool:
    return folder.name in ("site-packages", "node_modules") or (folder / "pyvenv.cfg").exists()


def _is_benchmark(path: Path) -> bool:
    try:
        if path.suffix == ".py":
            return bool(_TAKES_THE_FIXTURE.search(read_bytes(path)))
        return looks_like_config(read_document(path))
    except RecbenchError as error:
        print(printable(f"left out: {error}"))
        return False


def _workflow_files(arguments: str, runner: str) -> Iterator[tuple[str, str]]:
    """Yield the path and text of the workflow, and of the action if the project needs a copy.

    It needs none if the plugin was installed from GitHub, since the action is there too.
    """
    origin = json.loads(
        metadata.distribution("pytest-recbench").read_text("direct_url.json") or "{}"
    )
    url, commit = origin.get("url", ""), origin.get("vcs_info", {}).get("commit_id")
    on_github = re.fullmatch(r".*\bgithub\.com[/:]([\w.-]+/[\w.-]+?)(\.git)?/?", url)
    inputs = {"args": arguments}
    if commit and on_github:
        action = f"{on_github[1]}@{commit}"
    else:
        action = f"./{_LOCAL_ACTION}"
        # A wheel has it within the package, and a clone beside it.
        homes = [home / "action.yml" for home in (PACKAGE_FOLDER, PACKAGE_FOLDER.parent)]
        yield f"{_LOCAL_ACTION}/action.yml", next(filter(Path.exists, homes)).read_text("utf-8")
        if commit and url.startswith("https:"):
            inputs["plugin"] = f"git+{url}@{commit}"
        else:
            print("CI must install pytest-recbench: list it in the project's requirements.")
    workflow = _WORKFLOW.format(runner=runner, action=action, inputs=json.dumps(inputs))
    yield ".github/workflows/benchmarks.yml", workflow


def _existing_config(root: Path) -> Path | None:
    """Return the file that already configures pytest, which a new pytest.ini would override."""
    for name, heading in _CONFIGS.items():
        if (root / name).is_file() and heading in (root / name).read_bytes():
            return root / name
    return None


def _as_ini(settings: dict[str, list[str]]) -> str:
    return "".join("\n    ".join([f"{key} =", *values]) + "\n" for key, values in settings.items())


def _create(path: Path, text: str) -> bool:
    """Write a new file, and return False instead if the path exists."""
    if os.path.lexists(path):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RecbenchError(f"cannot write {path}: {error.strerror}") from None
    return True
