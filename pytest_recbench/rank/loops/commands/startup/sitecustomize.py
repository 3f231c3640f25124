"""The start-up hook that attaches recbench to each Python process of a command.

Python imports it through a symlink in a folder that is put on the command's PYTHONPATH.
"""

import importlib
import importlib.util
import os
import sys
from pathlib import Path


def _import_shadowed_sitecustomize() -> None:
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = own


def _attach(folder: str) -> None:
    """Import the copy of the plugin that holds this file, whatever is installed, and attach it."""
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
    _import_shadowed_sitecustomize()
    _attach(_folder)
