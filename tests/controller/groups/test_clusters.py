"""Whole runs on two hosts, which are two workers on this machine."""

import contextlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.hosts import Hosts, ending
from support.project import SUPPORT
from support.ranks import write

COUNTERS = "--recbench-gate=counters"


OPTIONS = ["--recbench-cpus=4", "--recbench-shared-dir=mount", COUNTERS]


@pytest.fixture(scope="module")
def update(new_project):
    project = new_project()
    write(
        project,
        """
        import parity
        @pytest.mark.recbench(model="dlrm", sharding="table_row_wise", tables=2, batch_size=8)
        def test_dlrm(recbench, train_step): recbench(train_step)

        @pytest.mark.recbench(sharding=["grid_shard", "table_row_wise", "table_column_wise"])
        @parity.SMALL
        def test_parity(recbench, sharded_model, train_step):
            for table in parity.plan_of(sharded_model).values():
                assert table.sharding_type == recbench.settings.sharding
                assert len(table.ranks) == (4 if table.sharding_type == "grid_shard" else 2)
            parity.Twin(recbench, sharded_model).check_training([train_step() for _ in range(4)])

        def test_environment(recbench, shared_tmp_path):
            names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
            rank = recbench.rank
            assert [int(os.environ[name]) for name in names] == [rank, 4, rank % 2, 2, rank // 2]
            assert os.environ["GROUP_WORLD_SIZE"] == "2" and "RECBENCH_SECRET" not in os.environ
            (shared_tmp_path / str(rank)).touch()
            seen = [None] * 4
            dist.all_gather_object(seen, (os.environ["WHO"], os.environ["MASTER_PORT"]))
            assert seen[0] == seen[1] != seen[2] == seen[3] and seen[0][1] == seen[2][1] != "0"
            assert len(list(shared_tmp_path.iterdir())) == 4

        @pytest.mark.recbench(world_size=[2, 3])
        def test_smaller(): assert os.environ["GROUP_WORLD_SIZE"] == "1"
        """,
    )
    (project.path / "mount").mkdir()
    project.copy(SUPPORT / "parity.py")
    with contextlib.closing(Hosts(project)) as hosts:
        agents = [hosts.agent(WHO="a"), hosts.agent(WHO="b")]
        run = project.run(*hosts.options, *OPTIONS, "--recbench-update")
        return SimpleNamespace(run=run, agent_statuses=[ending(agent)[0] for agent in agents])


def test_tests_pass_on_two_torchrun_agents(update):
    assert sorted(update.run.outcomes.values()) == ["passed"] * 6 + ["skipped"]


def test_a_world_size_that_hosts_cannot_share_is_skipped(update):
    message = update.run.messages["test_smaller[world_size:3]"]
    assert "needs 3 ranks, split evenly between hosts" in message


def test_agents_exit_cleanly_when_pytest_ends(update):
    assert update.agent_statuses == [0, 0]


def test_the_baseline_is_named_after_the_number_of_hosts(update):
    assert [Path(path).name for path in update.run.project.baselines()] == ["cpu-x4-2hosts.json"]


def test_the_shared_folder_is_left_empty(update):
    assert not list((update.run.project.path / "mount").iterdir())


def test_table_row_wise_keeps_each_table_on_one_host(update):
    tables = update.run.results["test_dlrm"]["metrics"]["plan"]["shardings"]
    placed = sorted((table["sharding"], table["ranks"]) for table in tables.values())
    assert placed == [("table_row_wise", [0, 1]), ("table_row_wise", [2, 3])]


def test_new_agents_pass_a_strict_check_against_that_baseline(new_project, update):
    project = new_project()
    project.continue_from(update.run)
    with contextlib.closing(Hosts(project)) as hosts:
        hosts.agent(), hosts.agent()
        gate = project.run(*hosts.options, *OPTIONS, "--recbench-strict", "-k", "dlrm")
    assert (gate.status, gate.verdicts()) == (0, {"test_dlrm": "unchanged"})


@pytest.fixture(scope="module")
def own_checkouts(new_project, tmp_path_factory):
    project = new_project()
    project.write("work.py", "CALLS = 1")
    project.write("late.py", "VALUE = 1")
    write(
        project,
        """
        import work
        def test_paired(recbench): recbench(lambda: [healthy() for _ in range(work.CALLS)])
        def test_imports_late(): import late
        """,
    )
    project.write("bench_train.yaml", "script: train.py")
    project.write(
        "train.py",
        """
        import torch, pytest_recbench, work
        torch.distributed.init_process_group("gloo")
        while True:
            for _ in range(work.CALLS):
                torch.distributed.all_reduce(torch.ones(1))
            pytest_recbench.tick()
        """,
    )
    project.commit()
    project.write("work.py", "CALLS = 2")
    elsewhere = shutil.copytree(project.path, tmp_path_factory.mktemp("host") / "elsewhere")
    (elsewhere / "late.py").write_text("VALUE = 2")
    with contextlib.closing(Hosts(project)) as hosts:
        hosts.worker(), hosts.worker(cwd=elsewhere)
        return project.run(*hosts.options, "--recbench-cpus=2", "--recbench-against=HEAD", COUNTERS)


def test_hosts_pair_their_own_checkouts(own_checkouts):
    assert own_checkouts.messages["test_paired"].startswith("cause: work.py:1 ")
    assert "collective_calls" in own_checkouts.results["test_paired"]["failing"]


def test_hosts_pair_a_script(own_checkouts):
    assert own_checkouts.messages["script"].startswith("cause: work.py:1 ")
    assert "collective_calls" in own_checkouts.results["script"]["failing"]


def test_a_host_with_other_code_is_refused_naming_the_file(own_checkouts):
    assert "is refused, because its code" in own_checkouts.messages["test_imports_late"]
    assert "\n  late.py differs\nGive" in own_checkouts.messages["test_imports_late"]
