"""What the doctor would install, for each stack on each kind of machine."""

from dataclasses import replace

import pytest

from pytest_recbench.stack import repairs
from pytest_recbench.stack.driver import Driver
from pytest_recbench.stack.fitting import diagnose
from pytest_recbench.stack.packages import ProbeResult, Stack
from pytest_recbench.stack.repairs import describe

NO_DRIVER = Driver(present=False)
LOGIN_NODE = Driver(present=True, cuda=(12, 4))
BROKEN = Driver(present=True, fault="error 802")
H100 = Driver(present=True, gpus=8, cuda=(13, 0), capability=(9, 0))
OLD_DRIVER = replace(H100, cuda=(12, 4))

CPU = Stack({"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"})
CUDA = Stack({"torch": "2.13.0", "fbgemm-gpu": "1.8.0", "torchrec": "1.8.0"}, (13, 0), 13)
TORCH_ALONE = Stack({"torch": "2.11.0+cu130"}, (13, 0))
INDEX = "--index-url https://download.pytorch.org/whl/"


@pytest.fixture(autouse=True)
def with_pip(monkeypatch):
    monkeypatch.setenv("UV_NO_SYNC", "1")
    monkeypatch.setattr("shutil.which", lambda _: None)


def changed(stack, packages, **fields):
    return replace(stack, packages=stack.packages | packages, **fields)


def commands(diagnosis):
    return [" ".join(step.words[3:]) for step in repairs.steps_of(diagnosis.repair)]


def installing(name, diagnosis):
    """The first command that names it, from its requirement on."""
    command = next(one for one in commands(diagnosis) if f" {name}==" in one)
    return command[command.index(f" {name}==") + 1 :]


@pytest.mark.parametrize(
    ("stack", "driver"),
    [(CPU, NO_DRIVER), (CPU, LOGIN_NODE), (CUDA, H100), (CUDA, LOGIN_NODE)],
)
def test_a_matching_stack_needs_nothing(stack, driver):
    found = diagnose(stack, driver, ProbeResult.WORKS)
    assert (found.problems, found.repair) == ([], None)


def test_the_cuda_build_is_swapped_on_request_without_pulling_it_back_in():
    found = diagnose(CUDA, NO_DRIVER, ProbeResult.IMPORT, build="cpu")
    assert found.needs_build is None
    assert commands(found) == [
        "install torch==2.13.0 tensordict torchmetrics==1.0.3 tqdm pyre-extensions",
        "uninstall -y fbgemm-gpu",
        "install --no-deps --force-reinstall fbgemm-gpu-cpu==1.8.*",
        "install --no-deps torchrec==1.8.*",
    ]


def test_without_a_driver_both_ways_on_are_named():
    text = describe(diagnose(CUDA, NO_DRIVER, ProbeResult.IMPORT))
    assert "`recbench doctor --fix --build cpu`" in text
    assert "login node, run the doctor on a node with GPUs, or pass --build cuda" in text


@pytest.mark.parametrize(
    ("stack", "driver", "outcome", "build"),
    [
        (CUDA, NO_DRIVER, ProbeResult.IMPORT, "cpu"),
        (changed(CUDA, {"fbgemm-gpu-cpu": "1.8.0"}), NO_DRIVER, ProbeResult.WORKS, "cpu"),
        (CUDA, OLD_DRIVER, ProbeResult.DEVICE, "cuda"),
        (CUDA, LOGIN_NODE, ProbeResult.IMPORT, "cuda"),
        (changed(CUDA, {"fbgemm-gpu": "2026.8.1"}), H100, ProbeResult.WORKS, "cuda"),
    ],
    ids=["no driver", "both builds", "old driver", "cause unknown", "a nightly that works"],
)
def test_a_cuda_stack_that_may_be_good_is_replaced_only_on_request(stack, driver, outcome, build):
    assert diagnose(stack, driver, outcome).needs_build == build


def test_nothing_is_installed_under_a_broken_driver():
    found = diagnose(CUDA, BROKEN, ProbeResult.IMPORT)
    assert (found.problems[0], found.repair) == ("error 802", None)


def test_cpu_ranks_do_not_mind_a_broken_driver():
    assert diagnose(CPU, BROKEN, ProbeResult.WORKS, build="cpu").problems == []


def test_a_cuda_stack_that_serves_cpu_ranks_is_kept_for_them():
    assert diagnose(CUDA, OLD_DRIVER, ProbeResult.WORKS, build="cpu").repair is None


def test_a_cluster_node_without_a_driver_has_to_say_what_it_wants():
    assert diagnose(TORCH_ALONE, NO_DRIVER, in_cluster=True).needs_build == "cpu"


@pytest.mark.parametrize(
    ("driver", "build", "fbgemm"),
    [
        (H100, None, "fbgemm-gpu"),
        (LOGIN_NODE, None, "fbgemm-gpu"),
        (NO_DRIVER, "cuda", "fbgemm-gpu"),
        (NO_DRIVER, None, "fbgemm-gpu-cpu"),
        (H100, "cpu", "fbgemm-gpu-cpu"),
    ],
)
def test_torch_alone_gets_pypis_fbgemm_for_the_machine(driver, build, fbgemm):
    found = diagnose(TORCH_ALONE, driver, ProbeResult.IMPORT, build=build)
    assert (found.needs_build, installing(fbgemm, found)) == (None, f"{fbgemm}==1.6.*")


def test_fbgemm_comes_from_the_index_of_torchs_cuda():
    found = diagnose(Stack({"torch": "2.13.0+cu126"}, (12, 6)), H100)
    assert installing("fbgemm-gpu", found) == f"fbgemm-gpu==1.8.* {INDEX}cu126"


def test_a_later_cuda_13_shares_pypis_fbgemm():
    found = diagnose(Stack({"torch": "2.14.1+cu132"}, (13, 2)), H100)
    assert installing("fbgemm-gpu", found) == "fbgemm-gpu==1.9.*"


def test_fbgemm_for_another_cuda_is_replaced_without_being_uninstalled_first():
    stack = changed(CUDA, {"torch": "2.13.0+cu126"}, torch_cuda=(12, 6))
    found = diagnose(stack, H100, ProbeResult.IMPORT)
    assert found.problems == ["FBGEMM is built for CUDA 13, and torch for 12.6"]
    assert (found.needs_build, found.repair.remove) == (None, [])
    assert installing("fbgemm-gpu", found).endswith("cu126")


@pytest.mark.parametrize(
    ("stack", "driver", "build"),
    [(Stack({}), OLD_DRIVER, None), (CUDA, OLD_DRIVER, "cuda"), (CUDA, NO_DRIVER, "cu126")],
)
def test_a_driver_before_580_gets_cuda_12(stack, driver, build):
    found = diagnose(stack, driver, build=build)
    assert installing("torch", found) == f"torch==2.13.0+cu126 {INDEX}cu126"
    assert installing("fbgemm-gpu", found) == f"fbgemm-gpu==1.8.* {INDEX}cu126"


@pytest.mark.parametrize(
    ("driver", "reason"),
    [
        (replace(H100, cuda=(11, 8)), "Upgrade it to 580"),
        (replace(H100, cuda=(12, 8), capability=(10, 0)), "Upgrade it to 580"),
        (replace(H100, capability=(7, 5)), "Build FBGEMM from source"),
        (replace(H100, capability=(10, 3)), "Build FBGEMM from source"),
        (replace(H100, capability=(11, 0)), "Build FBGEMM from source"),
    ],
)
def test_nothing_is_installed_that_could_not_run(driver, reason):
    found = diagnose(Stack({}), driver)
    assert found.repair is None
    assert reason in found.problems[-1]


def test_a_gpu_that_pypis_wheel_leaves_out_gets_pytorchs():
    found = diagnose(CUDA, replace(H100, capability=(12, 0)), ProbeResult.KERNEL)
    assert found.problems == ["this FBGEMM has no kernels for compute capability 12.0"]
    assert installing("fbgemm-gpu", found) == f"fbgemm-gpu==1.8.* {INDEX}cu130"


def test_a_build_from_source_that_runs_on_an_old_gpu_is_fine():
    assert diagnose(CUDA, replace(H100, capability=(7, 5)), ProbeResult.WORKS).problems == []


@pytest.mark.parametrize("outcome", [ProbeResult.DEVICE, ProbeResult.KERNEL])
def test_a_failure_on_the_device_is_not_answered_with_the_same_wheels(outcome):
    found = diagnose(CUDA, H100, outcome)
    assert (found.problems, found.repair) == ([outcome.value], None)


def test_both_builds_share_files_so_the_one_that_stays_is_installed_again():
    found = diagnose(changed(CUDA, {"fbgemm-gpu-cpu": "1.8.0"}), H100)
    assert commands(found)[1:3] == [
        "uninstall -y fbgemm-gpu-cpu",
        "install --no-deps --force-reinstall fbgemm-gpu==1.8.*",
    ]


def test_a_mismatch_keeps_the_users_torch():
    found = diagnose(changed(CPU, {"torch": "2.14.1"}), NO_DRIVER)
    assert "fbgemm-gpu-cpu 1.8.0 does not match torch 2.14.1, which needs 1.9" in found.problems
    assert installing("torch", found).startswith("torch==2.14.1 ")
    assert installing("fbgemm-gpu-cpu", found) == "fbgemm-gpu-cpu==1.9.*"


def test_a_cpu_stack_on_a_gpu_machine_is_replaced():
    found = diagnose(CPU, H100, ProbeResult.DEVICE)
    assert found.needs_build is None
    assert commands(found)[0] == "install --force-reinstall torch==2.13.0"
    assert "uninstall -y fbgemm-gpu-cpu" in commands(found)


def test_a_stack_that_works_under_other_names_is_left_alone():
    found = diagnose(Stack({"torch": "2.13.0"}, (13, 0)), H100, ProbeResult.WORKS)
    assert (found.problems, found.repair) == ([], None)


def test_the_cpu_extra_only_needs_torchrec_added():
    stack = Stack({"torch": "2.13.0", "fbgemm-gpu-cpu": "1.8.0"}, (13, 0))
    assert "fbgemm" not in " ".join(commands(diagnose(stack, NO_DRIVER, ProbeResult.IMPORT)))


@pytest.mark.parametrize(
    ("torch", "needed"), [("2.11.0", True), ("2.12.1", True), ("2.13.0", False)]
)
def test_torchrec_before_1_8_gets_iopath(torch, needed):
    assert ("iopath" in diagnose(Stack({"torch": torch}), NO_DRIVER).repair.needs) == needed


def test_a_missing_requirement_of_torchrec_is_named():
    found = diagnose(replace(CUDA, lacking=("iopath",)), H100, ProbeResult.IMPORT)
    assert (found.problems, found.needs_build) == (["TorchRec needs iopath"], None)


def test_an_unknown_torch_gets_no_guessed_command():
    found = diagnose(Stack({"torch": "3.1.0"}), NO_DRIVER)
    assert found.repair is None
    assert "known are torch 2.11 with 1.6" in found.problems[-1]
