import contextlib
import os
import signal
from functools import partial
from pathlib import Path

import hypothesis
import pytest
from support import cuda_stand_in
from support.project import SUPPORT, Project, user_environment
from support.warm_start import Servers

from pytest_recbench.stack import visible_gpus

SLOW = (
    "cli/test_bisect.py",
    "cli/test_selftest.py",
    "controller/groups/test_clusters.py",
    "controller/groups/test_fault_script.py",
    "controller/groups/test_lost_hosts.py",
    "controller/groups/test_monarch.py",
    "controller/groups/test_shutdown.py",
    "controller/test_rounds.py",
    "controller/test_secrets.py",
    "controller/test_versus.py",
    "cuda/test_paired.py",
    "loops/test_ending.py",
    "loops/test_faults.py",
    "loops/test_pipelines.py",
    "rank/test_process.py",
    "rank/test_sites.py",
    "recipes/test_action.py",
    "recipes/test_gitlab.py",
    "released/test_format_1.py",
    "sandbox/test_scripts.py",
    "simulation/test_branches.py",
    "simulation/test_cuda_scripts.py",
    "simulation/test_own_sharding.py",
    "simulation/test_parity.py",
    "simulation/test_simulated_runs.py",
    "trials/test_paired_imports.py",
    "workloads/collectives/test_replay.py",
    "workloads/test_documented_ranker.py",
    "workloads/test_inference.py",
    "workloads/test_managed_collisions.py",
    "workloads/test_models.py",
    "workloads/test_parallel.py",
    "workloads/test_training.py",
)
"""`make test` leaves these out, and `make test-all` runs them too."""

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
# A shell starts background jobs with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, tests that share runs go to one worker, which makes each once."""
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker(pytest.mark.slow)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if "new_project" in item.fixturenames:
                module = item.path.relative_to(config.rootpath).with_suffix("")
                item.add_marker(pytest.mark.xdist_group(".".join(module.parts)))


@pytest.fixture(scope="session")
def warm_servers():
    with contextlib.closing(Servers(user_environment(gpu=False))) as servers:
        yield servers


@pytest.fixture
def project(pytester, monkeypatch, request, warm_servers):
    """An empty project for one test, whose own folder and variables become the project's."""
    environment = user_environment(gpu=request.node.get_closest_marker("gpu"))
    for name in os.environ.keys() - environment.keys():
        monkeypatch.delenv(name)
    for name, value in environment.items() - os.environ.items():
        monkeypatch.setenv(name, value)
    pytester.syspathinsert()  # for runs within this process
    return Project(pytester.path, os.environ, warm_servers, pytester)


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, warm_servers):
    """Makes empty projects for module-scoped fixtures, so that several tests share one run.

    Those tests only read the run and its files. To go on from it, use `project.continue_from`.
    """

    def make(gpu=False):
        path, temp = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("temp")
        private = {"HOME": str(path), "PYTEST_DEBUG_TEMPROOT": str(temp)}
        return Project(path, user_environment(gpu) | private, warm_servers)

    return make


@pytest.fixture(scope="session")
def warm_stand_in_servers():
    environment = cuda_stand_in.environment(user_environment(gpu=False), gpus=1)
    with contextlib.closing(Servers(environment, "cuda")) as servers:
        yield servers


@pytest.fixture(scope="session")
def new_stand_in_project(new_project, request):
    """As `new_project`, on a machine whose GPUs are the stand-in's."""

    def make(gpus=1):
        project = new_project()
        project.environment = cuda_stand_in.environment(project.environment, gpus)
        project.warm_servers = request.getfixturevalue("warm_stand_in_servers")
        return project

    return make


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def new_cuda_project(request, new_project, new_stand_in_project):
    """Runs each test twice: on a GPU of the stand-in, and under the `gpu` marker on a real one."""
    return partial(new_project, gpu=True) if request.param == "gpu" else new_stand_in_project


@pytest.fixture(scope="module")
def run_cases(new_project, request):
    """Runs a file of `cases/` on ranks, in a project of its own unless one is given."""

    def run(name, *options, project=None):
        project = project or new_project()
        project.copy(SUPPORT / "parity.py")
        project.copy(request.path.parent / "cases" / f"{name}.py", "test_it.py")
        run = project.run("--recbench-gate=counters", *options)
        assert run.outcomes
        return run

    return run


@pytest.fixture
def public_data():
    folder = Path(__file__).resolve().parents[2] / "shared/data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder
