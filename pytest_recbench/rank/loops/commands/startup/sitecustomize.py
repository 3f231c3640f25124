"""Python imports this as it starts, through a link in a folder that a command has on its path."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _run_the_one_that_this_hides() -> None:
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = own


def _attach(folder: str) -> None:
    """Load this very copy of the plugin, whichever the environment has."""
    home = Path(__file__).resolve().parents[4] / "__init__.py"
    spec = importlib.util.spec_from_file_location("pytest_recbench", home)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("pytest_recbench.rank.loops.commands.attaching").attach(Path(folder))


if __name__ == "sitecustomize":
    _folder = os.fspath(Path(__file__).parent)
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    _run_the_one_that_this_hides()
    _attach(_folder)
