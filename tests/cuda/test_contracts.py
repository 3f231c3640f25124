"""Each belief in `cases/beliefs/` holds of the stand-in, and under `-m gpu` of a real GPU."""

import ast
from pathlib import Path

import pytest

BELIEFS = Path(__file__).parent / "cases/beliefs"
FILES = sorted(BELIEFS.glob("*.py"), key=lambda file: file.stem != "forks")
NAMES = [
    node.name.removeprefix("test_")
    for file in FILES
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
]


@pytest.fixture(scope="module")
def run(new_cuda_project):
    project = new_cuda_project()
    for file in FILES:
        project.copy(file, file.name)
    return project.run("-rP", *(file.name for file in FILES))


@pytest.mark.parametrize("belief", NAMES)
def test_belief(run, belief):
    cases = [name for name in run.outcomes if name.partition("[")[0] == f"test_{belief}"]
    assert cases, run
    assert {name: run.messages[name] for name in cases if name in run.messages} == {}
