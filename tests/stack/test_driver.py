"""What the driver's answers mean, against a compiled libcuda.so.1 that gives chosen ones."""

import shutil
import subprocess

import pytest

from pytest_recbench.cli.main import main
from pytest_recbench.errors import RecbenchError
from pytest_recbench.stack import driver, explain_import_failure, visible_gpus
from pytest_recbench.stack.driver import Driver, find_driver

LEAST = """
#include <stdlib.h>
int cuInit(unsigned flags) { if (getenv("CRASH")) _Exit(9); return atoi(getenv("STATUS")); }
int cuDeviceGetCount(int *count) { *count = 8; return 0; }
"""
MORE = """
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? 8 : which == 76 ? 6 : -1;
    return 0;
}
"""


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    folder = tmp_path_factory.mktemp("drivers")
    for name, source in {"least": LEAST, "full": LEAST + MORE}.items():
        (folder / name).mkdir()
        command = ["cc", "-shared", "-fPIC", "-xc", "-o", folder / name / "libcuda.so.1", "-"]
        subprocess.run(command, input=source, text=True, check=True, timeout=120)
    (folder / "empty").mkdir()
    (folder / "empty/libcuda.so.1").touch()
    return folder


@pytest.fixture
def install(libraries, monkeypatch, tmp_path):
    def install(status=0, library="least"):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries / library), prepend=":")
        monkeypatch.setenv("STATUS", str(status))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
    find_driver.cache_clear()
    yield install
    find_driver.cache_clear()


def plug_in_gpu(bus, module):
    device = bus / "0000:17:00.0"
    device.mkdir()
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x030200\n")
    if module:
        (device / "driver").symlink_to(f"../../drivers/{module}")


def test_two_calls_are_enough_to_count_the_gpus(install):
    install()
    assert find_driver() == Driver(present=True, gpus=8)


def test_a_driver_tells_its_cuda_and_the_gpus_capability(install):
    install(library="full")
    assert find_driver() == Driver(present=True, gpus=8, cuda=(12, 4), capability=(8, 6))


def test_a_login_node_has_a_driver_and_no_gpu(install):
    install(100, "full")
    assert find_driver() == Driver(present=True, cuda=(12, 4))


def test_a_machine_without_the_library_has_no_driver(install, monkeypatch):
    monkeypatch.setattr(driver, "_LIBRARY", "libcuda.so.1.none")
    assert find_driver() == Driver(present=False)


@pytest.mark.parametrize(
    ("status", "fix"),
    [(802, "nvidia-fabricmanager"), (803, "Reboot"), (34, "stubs"), (3, "nvidia-smi")],
)
def test_a_driver_that_does_not_start_is_an_error_with_its_fix(install, status, fix):
    install(status)
    with pytest.raises(RecbenchError, match=f"CUDA error {status}: .*{fix}.*--recbench-cpus"):
        visible_gpus()


def test_a_library_that_does_not_load_is_a_broken_driver(install):
    install(library="empty")
    assert "file too short" in find_driver().fault


def test_a_crash_is_a_broken_driver(install, monkeypatch):
    install()
    monkeypatch.setenv("CRASH", "1")
    assert "crashed (exit status 9)" in find_driver().fault


def test_a_hang_is_a_broken_driver(install, monkeypatch):
    monkeypatch.setattr(driver, "_ASK", "import signal; signal.pause()")
    monkeypatch.setattr(driver, "_TIMEOUT", 0.05)
    assert "no answer within" in find_driver().fault


@pytest.mark.parametrize("module", [None, "nouveau"])
def test_a_gpu_without_nvidias_module_is_not_a_login_node(install, tmp_path, module):
    install(100)
    plug_in_gpu(tmp_path, module)
    assert "modprobe nvidia" in find_driver().fault


def test_a_gpu_that_this_job_was_not_given_is_no_fault(install, tmp_path):
    install(100)
    plug_in_gpu(tmp_path, "nvidia")
    assert visible_gpus() == 0


def test_hiding_the_gpus_does_without_a_broken_driver(install, monkeypatch):
    install(802)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert visible_gpus() == 0


def test_cpu_ranks_do_not_stand_in_for_a_broken_driver(install, pytester, monkeypatch):
    install(802)
    monkeypatch.delenv("CI", raising=False)
    pytester.makepyfile("def test_it(recbench): recbench(int)")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    run = pytester.runpytest_subprocess("-p", "recbench", "--gpus", "8", timeout=300)
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    assert "CUDA error 802" in run.stderr.str()


def test_a_broken_driver_does_not_hide_a_failed_import(install):
    install(803)
    message = explain_import_failure("undefined symbol")
    assert "undefined symbol" in message
    assert "CUDA error 803" in message


def test_the_doctor_fails_on_a_broken_driver(install, monkeypatch, capsys):
    install(803)
    monkeypatch.setattr("pytest_recbench.stack.packages._SCRIPT", "")
    assert main(["doctor"]) == 1
    assert "problem: NVIDIA's driver is installed but does not work" in capsys.readouterr().out
