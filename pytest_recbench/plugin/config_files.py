"""Collects a YAML or JSON config file as a benchmark."""

from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from pytest_recbench._compat.pytest_internals import GeneratedModule
from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.configs import looks_like_config, read_config
from pytest_recbench.settings.documents import read_document

_FOR_PROGRAMS = {
    "args": ("script",),
    **dict.fromkeys(["step_on", "cwd", "env"], ("script", "command")),
}
"""The keys that only apply to a script or a command, and which of those each needs."""


def is_config(path: Path) -> bool:
    try:
        return looks_like_config(read_document(path))
    except RecbenchError:
        return False


class ConfigBenchmark(GeneratedModule):
    """Presents a config file as a module with one marked test, for normal sweeps, ids and `-k`."""

    def make_module(self) -> ModuleType:
        try:
            document = read_document(self.path)
            if document and not looks_like_config(document):
                pytest.skip("it holds no recbench setting", allow_module_level=True)
            layer = read_config(self.path).layer
        except RecbenchError as error:
            raise self.CollectError(str(error)) from None

        def train(recbench: Any, train_step: Any) -> None:
            recbench(train_step)

        def infer(recbench: Any, infer_step: Any) -> None:
            recbench(infer_step)

        def communicate(recbench: Any, collective: Any) -> None:
            recbench(collective)

        def replay(recbench: Any, replay: Any) -> None:
            recbench(replay)

        def script(recbench: Any) -> None:
            __tracebackhide__ = True  # A traceback would show the config file's arguments.
            recbench.script()

        def command(recbench: Any) -> None:
            __tracebackhide__ = True
            recbench.command()

        by_key: dict[str, Any] = {"collective": communicate, "size": communicate, "trace": replay}
        by_key |= {"quantize": infer, "export": infer, "script": script, "command": command}
        tests = {test for key, test in by_key.items() if key in layer}
        if len(tests) > 1 or (tests - {infer} and "model" in layer):
            keys = " and ".join(key for key in ("model", *by_key) if key in layer)
            raise self.CollectError(f"{self.path}: {keys} are not one benchmark; split the file")
        for key, takers in _FOR_PROGRAMS.items():
            if key in layer and layer.keys().isdisjoint(takers):
                raise self.CollectError(f"{self.path}: {key} is for a {' or a '.join(takers)}")
        test = tests.pop() if tests else train
        # Reports point at the file, and not at this module.
        test.__code__ = test.__code__.replace(co_filename=str(self.path), co_firstlineno=1)
        module = ModuleType(self.path.stem)
        setattr(module, test.__name__, pytest.mark.recbench(config=self.path)(test))
        return module

    def funcnamefilter(self, name: str) -> bool:
        return name in ("train", "infer", "communicate", "replay", "script", "command")
