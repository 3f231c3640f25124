"""A fix in a uv project must be in the files that uv keeps the environment to."""

import sys

import pytest
import tomlkit

from pytest_recbench.errors import RecbenchError
from pytest_recbench.stack import repairs
from pytest_recbench.stack.driver import Driver
from pytest_recbench.stack.fitting import diagnose
from pytest_recbench.stack.packages import Stack
from pytest_recbench.stack.repairs import Command, Edit

PROJECT = '# Ours.\n[project]\nname = "shop"\ndependencies = ["torchrec"]\n'
OVERRIDE = "\"fbgemm-gpu; sys_platform == 'never'\""
LINE = f"override-dependencies = [{OVERRIDE}]\n"
CUDA = Stack({"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "torchrec": "1.8.0"}, (13, 0), 13)
TO_CPU = diagnose(CUDA, Driver(present=False), build="cpu").repair
TO_CU126 = diagnose(Stack({"torch": "2.13.0+cu126"}, (12, 6)), Driver(present=True, gpus=1)).repair


@pytest.fixture(autouse=True)
def pyproject(tmp_path, monkeypatch):
    (tmp_path / "uv.lock").touch()
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))
    for name in ("UV", "UV_NO_SYNC", "UV_PROJECT_ENVIRONMENT"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "pyproject.toml"


def commands(repair):
    return [str(step) for step in repairs.steps_of(repair) if isinstance(step, Command)]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "before",
    [
        "",
        "[tool.uv.sources]\n",
        "[tool.uv] # Why.\npackage = false\n",
        '[tool.uv]\noverride-dependencies = ["numpy"]\n',
        "[tool]\nuv = { package = false }\n",
        "[tool.ruff]\nfix = true\n[build-system]\nrequires = []\n[tool.uv]\npackage = false\n",
        "[tool.ruff]\nfix = true\n[build-system]\nrequires = []\n[tool.mypy]\nstrict = true\n",
    ],
)
def test_the_cuda_build_is_overridden_once_and_the_rest_is_kept(pyproject, before, newline):
    pyproject.write_text(PROJECT + before, newline=newline)
    for step in (step for _ in range(2) for step in repairs.steps_of(TO_CPU)):
        if isinstance(step, Edit):
            step.run()
    expected = tomlkit.parse(PROJECT + before).unwrap()
    settings = expected.setdefault("tool", {}).setdefault("uv", {})
    settings.setdefault("override-dependencies", []).insert(0, OVERRIDE.strip('"'))
    after = pyproject.read_text()
    assert tomlkit.parse(after).unwrap() == expected
    assert after.count("#") == (PROJECT + before).count("#")


def test_the_stack_is_locked_before_anything_is_uninstalled(tmp_path):
    pins = "torch==2.13.0 'fbgemm-gpu-cpu==1.8.*' 'torchrec==1.8.*'"
    add, uninstall, sync = commands(TO_CPU)
    assert add == f"uv add --project {tmp_path} {pins} --no-sync"
    assert uninstall.startswith("uv pip uninstall")
    assert sync == f"uv sync --project {tmp_path} --inexact --reinstall-package=fbgemm-gpu-cpu"


def test_a_workspace_without_a_project_gets_the_stack_in_a_group(pyproject):
    pyproject.write_text("[tool.uv.workspace]\nmembers = []\n")
    assert " --dev " in commands(TO_CPU)[0]


def test_a_gpu_machine_is_told_of_the_override(pyproject):
    pyproject.write_text(f"{PROJECT}[tool.uv]\n{LINE}")
    with pytest.raises(RecbenchError, match="keeps FBGEMM's CUDA build out"):
        repairs.steps_of(TO_CU126)


def test_a_gpu_machine_is_told_of_a_source_that_keeps_torch_on_the_cpu(pyproject):
    pyproject.write_text(f'{PROJECT}[tool.uv.sources]\ntorch = {{ index = "pytorch-cpu" }}\n')
    repair = diagnose(Stack({"torch": "2.13.0+cpu"}), Driver(present=True, gpus=1)).repair
    with pytest.raises(RecbenchError, match="Take torch off"):
        repairs.steps_of(repair)


def test_the_lines_that_name_pytorchs_index_are_all_that_is_missing(pyproject):
    with pytest.raises(RecbenchError, match="whl/cu126") as raised:
        repairs.steps_of(TO_CU126)
    pyproject.write_text(PROJECT + str(raised.value).partition("\n")[2])
    assert "'fbgemm-gpu==1.8.*'" in commands(TO_CU126)[0]


def test_an_environment_that_uv_does_not_sync_is_mended_alone(monkeypatch):
    monkeypatch.setenv("UV_NO_SYNC", "1")
    assert repairs.find_root() is None


def test_another_environment_does_not_edit_the_project_around_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "other"))
    assert repairs.find_root() is None


def test_an_environment_elsewhere_is_the_projects_if_uv_is_told_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "prefix", "/opt/env")
    monkeypatch.setenv("UV_PROJECT_ENVIRONMENT", "/opt/env")
    assert repairs.find_root() == tmp_path
