"""The command, and what it reads and runs."""

import sys

import pytest

from pytest_recbench.cli import doctor
from pytest_recbench.cli.main import main
from pytest_recbench.stack import repairs
from pytest_recbench.stack.driver import Driver
from pytest_recbench.stack.packages import ProbeResult, Stack, find_stack, probe
from pytest_recbench.stack.repairs import Command

NO_DRIVER = Driver(present=False)
CPU = {"torch": "2.13.0", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"}
CUDA = {"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "torchrec": "1.8.0"}
# Its FBGEMM has kernels for the CPU alone, and fails as the real one does on a GPU that it lacks.
TORCH = """
from unittest import mock
distributed, int64, ops = mock.Mock(), None, mock.Mock()
def ones(size, dtype, device):
    return mock.Mock(device=device, **{"cumsum.return_value.tolist.return_value": [1, 2, 3]})
def cumsum(tensor):
    if tensor.device != "cpu":
        raise RuntimeError("CUDA error: no kernel image is available\\nCompile with DSA.")
    return mock.Mock(**{"tolist.return_value": [0, 1, 2, 3]})
ops.fbgemm.asynchronous_complete_cumsum = cumsum
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a machine whose installer only keeps a log. Once that exists, the stack is `CPU`."""
    log = tmp_path / "installer.log"

    def set_up(packages, driver=NO_DRIVER):
        installer = ["sh", "-c", f'echo "$@" >> {log}', "installer"]
        monkeypatch.setenv("UV_NO_SYNC", "1")
        monkeypatch.setattr(repairs, "_pip", lambda *words: Command([*installer, *words]))
        monkeypatch.setattr(doctor, "find_driver", lambda: driver)
        monkeypatch.setattr(doctor, "has_job_scheduler", lambda: False)
        monkeypatch.setattr(
            doctor, "find_stack", lambda: Stack(CPU if log.exists() else packages, (13, 0))
        )
        if "torchrec" not in packages:
            write(tmp_path, {"torchrec/__init__.py": f"open({str(log)!r}).close()"})
        return log

    write(tmp_path, {"torch.py": TORCH, "fbgemm_gpu.py": "", "torchrec/distributed.py": ""})
    write(tmp_path, {"torchrec/__init__.py": ""})
    monkeypatch.chdir(tmp_path)
    return set_up


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_doctor_passes_this_environment(capsys):
    assert main(["doctor"]) == 0
    assert "torch, FBGEMM and TorchRec load" in capsys.readouterr().out


@pytest.mark.parametrize("fix", [False, True])
def test_doctor_runs_what_it_prints_only_when_asked(machine, capsys, fix):
    log = machine({"torch": "2.13.0"})
    assert main(["doctor", *["--fix"] * fix]) == (0 if fix else 1)
    assert "install --no-deps 'torchrec==1.8.*'" in capsys.readouterr().out
    assert (log.exists() and "install --no-deps torchrec==1.8.*" in log.read_text()) == fix


@pytest.mark.parametrize("driver", [NO_DRIVER, Driver(present=True, fault="802")])
def test_fix_alone_leaves_a_cuda_stack_where_no_gpu_answers(machine, driver):
    log = machine(CUDA, driver)
    assert (main(["doctor", "--fix"]), log.exists()) == (1, False)


def test_a_cuda_stack_is_removed_when_the_cpu_build_is_asked_for(machine):
    log = machine(CUDA)
    assert main(["doctor", "--fix", "--build", "cpu"]) == 0
    assert "uninstall fbgemm-gpu" in log.read_text().splitlines()


def test_a_login_node_without_a_driver_checks_the_versions_alone(machine, capsys):
    machine(CUDA)
    assert main(["doctor", "--build", "cuda"]) == 0
    assert "not loaded, as that takes a driver" in capsys.readouterr().out


def test_fbgemm_is_tried_on_the_gpu(machine, capsys):
    machine(CUDA, Driver(present=True, gpus=1))
    assert main(["doctor"]) == 1
    assert capsys.readouterr().out.endswith("CUDA error: no kernel image is available\n")


def test_a_crash_is_laid_to_the_stage_that_it_ended(machine, tmp_path):
    write(tmp_path, {"fbgemm_gpu.py": "import os; os.kill(os.getpid(), 9)"})
    assert probe("cpu") == (ProbeResult.IMPORT, "exit status -9.")


def test_the_cause_of_a_failed_import_is_shown(machine, tmp_path):
    raising = "try: raise OSError('no libcudart')\nexcept OSError: raise ImportError('no load')"
    write(tmp_path, {"fbgemm_gpu.py": raising})
    assert probe("cpu") == (ProbeResult.IMPORT, "ImportError: no load, from OSError: no libcudart")


def test_an_unknown_build_is_refused(capsys):
    assert main(["doctor", "--build", "12.6"]) == 2
    assert "such as cu126" in capsys.readouterr().err


def test_the_builds_cuda_is_read_from_the_files(tmp_path, monkeypatch):
    files = {
        "torch/__init__.py": "",
        "torch/version.py": "debug = False\ncuda: Optional[str] = '12.6'\n",
        "fbgemm_gpu/__init__.py": "",
        "fbgemm_gpu/fbgemm_gpu_tbe_utils.so": "\0libc10.so\0libcudart.so.13\0",
    }
    write(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch", "fbgemm_gpu"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    found = find_stack()
    assert (found.torch_cuda, found.fbgemm_cuda) == ((12, 6), 13)


def test_what_torchrec_lacks_is_found(tmp_path, monkeypatch):
    write(tmp_path, {"torchrec-1.6.1.dist-info/METADATA": "Name: torchrec\nVersion: 1.6.1\n"})
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        found = find_stack()
    assert "iopath" in found.lacking
