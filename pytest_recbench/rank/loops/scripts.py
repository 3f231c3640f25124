"""A training script, and how to run it within this process."""

import os
import re
import runpy
import shlex
import sys
from collections.abc import Container, Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from pytest_recbench.errors import RecbenchError
from pytest_recbench.protocol.environment import OUR_THREADS_VARIABLE, rank_environment
from pytest_recbench.rank import imports
from pytest_recbench.rank.loops.intercepting import intercepting
from pytest_recbench.settings.vocabulary import Settings

_EXAMPLE = 'recbench.script("train.py", "--epochs", "100")'
_AS_A_COMMAND = "`command`, in place of `script`, as you would type it"
_MASTER = ("127.0.0.1", 29500)


@dataclass(frozen=True)
class Script:
    """A file or a module, with its arguments."""

    name: str
    path: Path | None
    """None for a module."""
    arguments: list[str]

    @classmethod
    def of(cls, command: Sequence[object], folder: Path) -> "Script":
        if odd := [word for word in command if isinstance(word, list | tuple | dict | None)]:
            raise RecbenchError(f"{odd[0]!r} is no argument; give them one by one: {_EXAMPLE}")
        first, *rest = map(str, command)
        if first == "-m":
            if not rest:
                raise RecbenchError('"-m" needs the name of a module after it')
            return cls(rest[0], None, rest[1:])
        path = Path(imports.on_this_side(str(folder / Path(first).expanduser())))
        if not path.is_file():
            hint = f"; give each argument on its own: {_EXAMPLE}" if " " in first else ""
            raise RecbenchError(
                f"there is no script {path}. Its path is relative to the file that names it{hint}"
            )
        if _is_for_a_shell(path):
            raise RecbenchError(f"{path.name} is no Python script. Run it with {_AS_A_COMMAND}")
        return cls(path.name, path.resolve(), rest)

    @classmethod
    def of_settings(cls, settings: Settings) -> "Script":
        if (path := settings.script) is None:
            raise RecbenchError(f"name the script, as in {_EXAMPLE}, or by the setting `script`")
        # The setting is a path, so `-m package.module` has had its file's folder put before it.
        module = re.fullmatch(r"-m\s+(\S+)\s*", path.name)
        has_arguments = re.search(r"\.py\s|\s--?\w|/-m\s", str(path))
        if has_arguments and not (module or path.is_file()):
            raise RecbenchError(
                "`script` names a file, or a module after -m, and no more. Put its arguments in "
                '`args`, as in args: [--epochs, "100"]'
            )
        words = ["-m", module[1]] if module else [path]
        return cls.of([*words, *(settings.args or ())], Path.cwd())

    def run(self) -> None:
        """As `python` would: under the name `__main__`, with its own folder first on the path."""
        __tracebackhide__ = True
        folder = self.path.parent if self.path else Path.cwd()
        with (
            mock.patch.object(sys, "argv", [self.name, *self.arguments]),
            mock.patch.object(sys, "path", [str(folder), *sys.path]),
            intercepting(vars(torch.multiprocessing)["start_processes"], self._refuse_to_spawn),
        ):
            if self.path:
                # runpy's frames have no file, and `inspect.stack` searches all modules for each.
                main = ModuleType("__main__")
                vars(main).update(__file__=str(self.path), __cached__=None)
                code = compile(self.path.read_bytes(), self.path, "exec", dont_inherit=True)
                sys.argv[0], replaced = str(self.path), sys.modules["__main__"]
                sys.modules["__main__"] = main
                try:
                    exec(code, vars(main))
                finally:
                    sys.modules["__main__"] = replaced
            elif util.find_spec(self.name):
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                raise RecbenchError(f"there is no module {self.name} to run from {folder}")

    def as_command(self, ranks: int, given: Container[str]) -> str:
        """Return a line for bash that starts it as torchrun would, but keeps `given` variables."""
        program = [str(self.path)] if self.path else ["-m", self.name]
        threads = {name: "1" for name in [os.environ.get(OUR_THREADS_VARIABLE)] if name}
        lines = ["trap 'exit 1' USR1"]
        for rank in range(ranks):
            variables = threads | rank_environment(rank, ranks, 1, _MASTER, "recbench")
            words = [f"{name}={value}" for name, value in variables.items() if name not in given]
            words.append(shlex.join(["python", *program, *self.arguments]))
            lines.append(f"{' '.join(words)} || kill -USR1 $$ &")
        return "\n".join([*lines, "wait"])

    def _refuse_to_spawn(self, *_: object, **__: object) -> None:
        __tracebackhide__ = True
        raise RecbenchError(f"{self.name} starts its own ranks. Run it with {_AS_A_COMMAND}")


def _is_for_a_shell(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".sh" or bool(re.match(rb"#!.*sh\b", file.readline(200)))
