"""Deferring recbench's hooks in a command's process until it has imported torch.

Every Python process of the command runs this at start-up, so it must import nothing slow.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from pytest_recbench.rank.loops.commands.folder import Folder


def attach(path: Path) -> None:
    """Have this process watch for steps once it has imported torch, and no sooner."""
    folder = Folder(path)
    if folder.redirect.exists():
        # Another interpreter may lack our dependencies. If it imports torch, it is refused below.
        with contextlib.suppress(ImportError):
            from pytest_recbench.protocol.launching import Redirect
            from pytest_recbench.rank import imports

            imports.install(Redirect.model_validate_json(folder.redirect.read_bytes()))

    def watch() -> None:
        sys.meta_path[:] = [one for one in sys.meta_path if not isinstance(one, _AfterTorch)]
        if folder.training.exists():
            return
        try:
            import greenlet  # noqa: F401

            from pytest_recbench.rank.loops.commands.training import TrainingProcess
        except ImportError as error:
            folder.refusal.write_text(f"{sys.executable}: {error}", encoding="utf-8")
        else:
            TrainingProcess(folder).watch()

    if "torch" in sys.modules:
        watch()
    else:
        sys.meta_path.insert(0, _AfterTorch(watch))


class _AfterTorch:
    """An import finder that calls a function when the import of torch has ended."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            original = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                original(module)
                self._function()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
