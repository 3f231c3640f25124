"""The commands and edits that fix an installation of torch, FBGEMM and TorchRec.

In a uv project the fix goes into pyproject.toml, or the next `uv run` would undo it.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any

from pytest_recbench.errors import RecbenchError
from pytest_recbench.stack.driver import find_driver, has_job_scheduler
from pytest_recbench.stack.fitting import Diagnosis, Repair, Wheel, diagnose
from pytest_recbench.stack.packages import FBGEMM_CPU, FBGEMM_CUDA, ProbeResult, find_stack

_INSTALL_TIMEOUT = 3600
_KEY = "override-dependencies"
_WITHOUT_CUDA = f"{FBGEMM_CUDA}; sys_platform == 'never'"
"""uv puts this in place of TorchRec's requirement, and no platform matches it."""
_KEEP_THE_FILE = "To change this environment alone, set UV_NO_SYNC=1, and keep it set for `uv run`."


@dataclass(frozen=True)
class Command:
    words: list[str]

    def __str__(self) -> str:
        return shlex.join(self.words)

    def run(self) -> None:
        try:
            subprocess.run(self.words, check=True, timeout=_INSTALL_TIMEOUT)
        except (OSError, subprocess.SubprocessError) as error:
            raise RecbenchError(f"the fix did not finish: {error}") from None


@dataclass(frozen=True)
class Edit:
    path: Path
    text: str
    description: str

    def __str__(self) -> str:
        return f"# in {self.path}, {self.description}"

    def run(self) -> None:
        try:
            self.path.write_bytes(self.text.encode())
        except OSError as error:
            raise RecbenchError(f"cannot write {self.path}: {error.strerror}") from None


Step = Command | Edit


def find_root() -> Path | None:
    """Return the root of the uv project that manages this environment, if there is one."""
    if os.environ.get("UV_NO_SYNC", "").lower() in ("1", "true", "yes", "on"):
        return None
    prefix = Path(sys.prefix)
    environment = os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv")
    for folder in (Path.cwd(), *Path.cwd().parents, prefix.parent):
        is_project = (folder / "uv.lock").is_file() and (folder / "pyproject.toml").is_file()
        if is_project and (folder / environment).resolve() == prefix.resolve():
            return folder
    return None


def _uv_steps(root: Path, repair: Repair) -> list[Step]:
    import tomlkit  # Only the doctor needs it, and every rank imports this module.

    path = root / "pyproject.toml"
    try:
        document: Any = tomlkit.parse(path.read_bytes().decode())
    except (OSError, ValueError) as error:
        raise RecbenchError(f"cannot read {path}: {error}") from None
    settings = document.get("tool", {}).get("uv", {})
    overridden = any(map(_excludes_cuda, settings.get(_KEY, [])))
    for_cpu = repair.fbgemm.name == FBGEMM_CPU
    if overridden and not for_cpu:
        raise RecbenchError(
            f"{path} keeps FBGEMM's CUDA build out. Take {FBGEMM_CUDA} off its {_KEY}, and run "
            f"`uv remove {FBGEMM_CPU}`. {_KEEP_THE_FILE}"
        )
    if "torch" in repair.remove and "torch" in settings.get("sources", {}):
        raise RecbenchError(
            f"{path} says where torch comes from, and that build cannot use GPUs. Take torch off "
            f"its [tool.uv.sources]. {_KEEP_THE_FILE}"
        )
    _require_sources(path, settings, [repair.torch, repair.fbgemm])

    uv = os.environ.get("UV", "uv")
    found: list[Step] = []
    if for_cpu and not overridden:
        description = f'add "{_WITHOUT_CUDA}" to {_KEY} under [tool.uv], for all who use it'
        table = document.setdefault("tool", {}).setdefault("uv", {})
        table.setdefault(_KEY, []).insert(0, _WITHOUT_CUDA)
        found.append(Edit(path, document.as_string(), description))
    # The lock comes first, so that nothing is uninstalled for a stack that cannot be had. The root
    # of a workspace need not be a project, and then it can only have groups.
    wheels = [repair.torch, repair.fbgemm, repair.torchrec]
    group = [] if "project" in document else ["--dev"]
    add = [uv, "add", "--project", str(root), *group, *(wheel.requirement for wheel in wheels)]
    found.append(Command([*add, "--no-sync"]))
    if repair.remove:
        found.append(Command([uv, "pip", "uninstall", "--python", sys.executable, *repair.remove]))
    again = [f"--reinstall-package={wheel.name}" for wheel in wheels if wheel.change]
    return [*found, Command([uv, "sync", "--project", str(root), "--inexact", *again])]


def _excludes_cuda(override: object) -> bool:
    return bool(re.match(r"(?i)fbgemm[-_.]gpu\s*;", str(override)))


def _require_sources(path: Path, settings: dict[str, Any], wheels: list[Wheel]) -> None:
    """Ask the user to add a missing index, as `uv add --index` would use it for every package."""
    missing = [wheel for wheel in wheels if wheel.index and not _has_source(settings, wheel)]
    if not missing:
        return
    name = f"pytorch-{missing[0].index}"
    lines = ["[tool.uv.sources]", *(f'{wheel.name} = {{ index = "{name}" }}' for wheel in missing)]
    lines += ["[[tool.uv.index]]", f'name = "{name}"', f'url = "{missing[0].index_url}"']
    listed = "".join(f"\n  {line}" for line in [*lines, "explicit = true"])
    raise RecbenchError(f"Put these in {path}, and run `recbench doctor` again:{listed}")


def _has_source(settings: dict[str, Any], wheel: Wheel) -> bool:
    """Return whether uv takes the wheel from its index, or from a mirror of that."""
    source = settings.get("sources", {}).get(wheel.name, [])
    names = [one.get("index") for one in (source if isinstance(source, list) else [source])]
    urls = [
        index.get("url", "") for index in settings.get("index", []) if index.get("name") in names
    ]
    return any(url.rstrip("/").endswith(f"/{wheel.index}") for url in urls)


def steps_of(repair: Repair) -> list[Step]:
    """Return the steps of a repair. Raise an error with instructions if the user must act first."""
    if root := find_root():
        return _uv_steps(root, repair)
    torch, fbgemm, torchrec = repair.torch, repair.fbgemm, repair.torchrec
    found: list[Step] = []
    if "torch" in repair.remove:
        # Unlike uninstalling it first, this leaves the old torch if the new one cannot be had.
        found.append(_pip("install", "--force-reinstall", torch.requirement))
    if torch.index:
        found.append(_pip("install", torch.requirement, "--index-url", torch.index_url))
    # Pinning torch keeps the installer from replacing it to suit another package.
    found.append(_pip("install", torch.requirement, *repair.needs))
    if other_builds := [name for name in repair.remove if name != "torch"]:
        found.append(_pip("uninstall", *other_builds))
    if fbgemm.change:
        # The old build stays until the new one has been downloaded.
        source = ["--index-url", fbgemm.index_url] if fbgemm.index else []
        found.append(_pip("install", "--no-deps", "--force-reinstall", fbgemm.requirement, *source))
    again = ["--force-reinstall"] if torchrec.change else []
    return [*found, _pip("install", "--no-deps", *again, torchrec.requirement)]


def _pip(verb: str, *arguments: str) -> Command:
    if util.find_spec("pip") is None and shutil.which("uv"):
        return Command(["uv", "pip", verb, "--python", sys.executable, *arguments])
    confirm = ["-y"] if verb == "uninstall" else []
    return Command([sys.executable, "-m", "pip", verb, *confirm, *arguments])


def describe(diagnosis: Diagnosis, build: str | None = None) -> str:
    listed = ", ".join(f"{name} {version}" for name, version in diagnosis.packages.items())
    lines = [f"installed: {listed or 'nothing'}"]
    lines += [f"problem: {problem}" for problem in diagnosis.problems]
    lines += diagnosis.notes
    if diagnosis.repair:
        build = diagnosis.needs_build or build
        command = "recbench doctor --fix" + (f" --build {build}" if build else "")
        try:
            steps = steps_of(diagnosis.repair)
        except RecbenchError as instructions:
            lines.append(str(instructions))
        else:
            lines += [f"To fix it, run `{command}`, which runs:", *(f"  {step}" for step in steps)]
    return "\n".join(lines)


def explain_import_failure(error: object) -> str:
    diagnosis = _diagnose_here(ProbeResult.IMPORT)
    return f"the torch, FBGEMM and TorchRec stack does not load: {error}\n{describe(diagnosis)}"


def explain_problems() -> str | None:
    """Describe what the versions and the driver show to be wrong, if anything."""
    diagnosis = _diagnose_here(ProbeResult.UNTRIED)
    return describe(diagnosis) if diagnosis.problems else None


def _diagnose_here(outcome: ProbeResult) -> Diagnosis:
    return diagnose(find_stack(), find_driver(), outcome, in_cluster=has_job_scheduler())
