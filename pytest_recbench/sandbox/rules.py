"""The rules for which of a sandboxed group's writes persist, and which are discarded."""

import contextlib
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from pytest_recbench.protocol.launching import Job

ROOT = Path("/")
KERNEL = (Path("/dev"), Path("/proc"), Path("/sys"))
"""The kernel's file systems, which stay writable for devices and shared memory."""
_CACHES = {
    "HF_HOME": "{cache}/huggingface",
    "TORCH_HOME": "{cache}/torch",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TRITON_CACHE_DIR": "{home}/.triton",
    "CUDA_CACHE_PATH": "{home}/.nv",
    **dict.fromkeys(["HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCHINDUCTOR_CACHE_DIR"], ""),
}
"""The variable that moves each compile or download cache, and where it is by default."""


@dataclass
class PathRules:
    """What happens to writes, by resolved path. The rule of the innermost folder applies."""

    private: list[Path] = field(default_factory=list)
    """Folders in which writes are discarded."""
    real: dict[Path, Path] = field(default_factory=dict)
    """Folders in which writes persist, each mapped to the folder that receives them."""
    copied_out: list[Path] = field(default_factory=list)
    """Files that are copied out at the end, since a new or replaced file cannot be mounted."""
    hidden: list[Path] = field(default_factory=list)
    """Files that the candidate writes, and that the reference must not see."""


class NewFolders:
    """Creates the folders that must exist to be writable, and later removes those left empty."""

    def __init__(self) -> None:
        self._made: list[Path] = []

    def make(self, folder: Path) -> Path:
        for one in (*reversed(folder.parents), folder):
            if not one.exists():
                one.mkdir(exist_ok=True)
                self._made.append(one)
        return folder

    def remove_empty(self) -> None:
        while self._made:
            with contextlib.suppress(OSError):
                self._made.pop().rmdir()


def make_rules(job: Job, always_real: list[Path], folders: NewFolders) -> PathRules:
    """Build the path rules for a job.

    A script's writes are private everywhere, and those of a revision's other tests in the working
    tree. The exceptions are `always_real`, compile and download caches, and the `writes` setting.
    """
    project = Path(job.project).resolve()
    rules = PathRules(private=[project, *map(Path, job.redirect.linked if job.redirect else ())])
    real = list(always_real)
    if job.sandbox.script:
        rules.private += [ROOT, Path(job.cwd), _home(), Path(tempfile.gettempdir())]
        rules.private = [path.resolve() for path in filter(os.path.isdir, rules.private)]
        real += KERNEL
    for cache in _caches():
        # A cache that contains the project, as with HF_HOME=., would leave nothing protected.
        if not project.is_relative_to(cache) and (job.sandbox.script or project in cache.parents):
            with contextlib.suppress(OSError):
                real.append(folders.make(cache))
    rules.real = {path: path for path in real}
    for name in job.sandbox.writes:
        path = Path(name).resolve()
        is_folder = name.endswith("/") or path.is_dir()
        if job.reference:
            _add_reference_write(rules, job, path, is_folder=is_folder)
        elif is_folder:
            rules.real[path] = folders.make(path)
            rules.private = [one for one in rules.private if not one.is_relative_to(path)]
        else:
            rules.copied_out.append(path)
    rules.copied_out = [p for p in rules.copied_out if rules.real.keys().isdisjoint(p.parents)]
    return rules


def _add_reference_write(rules: PathRules, job: Job, path: Path, *, is_folder: bool) -> None:
    """Add the rule for a path in `writes`, so that a reference writes to its own copy of it."""
    project = Path(job.project).resolve()
    tree = Path(job.redirect.target) if job.redirect else None
    if project.is_relative_to(path):
        rules.real |= {tree: tree} if tree else {}
    elif not any(map(path.is_relative_to, rules.private)):
        return
    elif not is_folder:
        rules.hidden.append(path)
    else:
        assert job.reference is not None
        own = Path(job.reference, path.relative_to(ROOT))
        if tree and project in path.parents:
            own = (tree / path.relative_to(project)).resolve()
        own.mkdir(parents=True, exist_ok=True)
        rules.real |= {path: own, own: own}


def inductor_cache() -> str:
    """Return Inductor's cache folder.

    It must be kept writable: the default is in the temporary folder, whose writes are discarded.
    """
    default = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(default)


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # A container may run as a user who has no name.
        return Path(tempfile.gettempdir())


def _caches() -> list[Path]:
    home = _home()
    places = {"home": home, "cache": os.environ.get("XDG_CACHE_HOME") or home / ".cache"}
    names = [os.environ.get(name) or usual.format(**places) for name, usual in _CACHES.items()]
    return [Path(name).resolve() for name in (*names, inductor_cache()) if name]


def remove_tree(folder: Path) -> None:
    """Remove a folder as far as possible, even if its subfolders lack permissions."""
    for parent, names, _ in os.walk(folder):
        for one in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not one.is_symlink():
                    one.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
