"""A prune touches only what its run could have measured. None of these runs needs a rank."""

import sys

import pytest
from support.records import entry

from pytest_recbench.records.platform import Platform
from pytest_recbench.records.store import BaselineStore

HERE = Platform(device="cpu", world_size=2)
PRUNE = ["--recbench-prune", "--recbench-cpus=2"]


def record(project, test_id, platform=HERE):
    store = BaselineStore(project.path / "baselines")
    store.revise("counters", platform, {test_id: lambda _: entry(ops=1)})


@pytest.mark.parametrize(
    "elsewhere",
    [
        Platform(device="cuda", world_size=2, gpu="H100"),
        Platform(device="cpu", world_size=8),
        Platform(device="cpu", world_size=2, simulated="cluster"),
    ],
    ids=str,
)
def test_other_devices_keep_a_test_that_may_exist_only_there(project, elsewhere):
    project.write("test_it.py", "def test_plain(): pass")
    record(project, "test_it.py::test_there", elsewhere)
    before = project.baselines()
    record(project, "test_it.py::test_gone")
    assert "pruned 1 orphan" in project.run(*PRUNE).text
    assert project.baselines() == before


@pytest.mark.parametrize("root", ["bench", "elsewhere", "by an ini file"])
def test_a_prune_from_another_root_is_refused(project, root):
    project.write("bench/test_it.py", "def test_a(): pass")
    project.write("elsewhere/README", "")
    record(project, "bench/test_it.py::test_a")
    before, options = project.baselines(), [f"--rootdir={root}"]
    if root == "by an ini file":
        project.copy(project.path / "tox.ini", "bench/pytest.ini")
        options = []
    run = project.run("bench", *PRUNE, "--recbench-baselines=baselines", *options)
    assert (run.status, project.baselines()) == (4, before)
    assert f"Pass --rootdir={project.path}" in run.text


@pytest.mark.parametrize("allowed", [[], ["--recbench-allow=bench/*"]])
def test_an_update_under_the_wrong_root_does_not_clear_the_way_for_a_prune(project, allowed):
    project.write("bench/test_it.py", "def test_a(): pass")
    record(project, "bench/test_it.py::test_a")
    record(project, "test_it.py::test_a")
    before = project.baselines()
    run = project.run(
        "bench", *PRUNE, "--recbench-baselines=baselines", "--rootdir=bench", *allowed
    )
    assert (run.status == 4, project.baselines() == before) == (not allowed, not allowed)


def test_the_baselines_of_a_file_that_moved_to_a_subfolder_are_pruned(project):
    for file in ("sub/test_moved.py", "test_kept.py"):
        project.write(file, "def test_a(): pass")
        record(project, f"{file.removeprefix('sub/')}::test_a")
    assert "pruned 1 orphan" in project.run(*PRUNE).text


def test_an_allowance_prunes_the_only_file_after_it_moved_to_a_subfolder(project):
    project.write("sub/test_it.py", "def test_a(): pass")
    record(project, "test_it.py::test_a")
    advice = "--recbench-allow=test_it.py"
    refused = project.run(*PRUNE)
    assert (refused.status, advice in refused.text) == (4, True)
    assert "pruned 1 orphan" in project.run(*PRUNE, advice).text


def test_a_root_that_an_option_has_moved_is_named(project):
    (project.path / "tox.ini").unlink()
    project.write("work/test_it.py", "def test_a(): pass")
    project.write("out.json", "")
    command = "cd work && python -m pytest -p recbench test_it.py --recbench-json ../out.json"
    _, output = project.execute("sh", "-c", command.replace("python", sys.executable))
    assert "because it took ../out.json for a test path" in output


@pytest.mark.parametrize(
    ("override", "test_id"),
    [
        ("python_functions=test_a", "test_b[batch_size:8]"),
        ("python_classes=Other", "TestC::test_c"),
        ("recbench_settings=", "test_b[batch_size:8]"),
    ],
)
def test_a_test_that_an_ini_override_hides_is_kept(project, override, test_id):
    source = "def test_a(): pass\ndef test_b(): pass\nclass TestC:\n    def test_c(self): pass"
    project.write("test_it.py", source)
    record(project, f"test_it.py::{test_id}")
    before = project.baselines()
    record(project, "test_it.py::test_gone")
    assert "pruned 1 orphan" in project.run(*PRUNE, "-o", override).text
    assert project.baselines() == before
