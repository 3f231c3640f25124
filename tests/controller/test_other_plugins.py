"""Other plugins, on tests that run on ranks."""

import pytest
from support.ranks import write


@pytest.fixture(scope="module")
def together(new_project):
    project = new_project()
    write(
        project,
        """
        import random
        def stuck(): time.sleep(600)
        @pytest.mark.timeout(10)
        def test_timeout(): stuck() if dist.get_rank() else healthy()
        @pytest.mark.flaky(reruns=2)
        def test_flaky(recbench):
            with open(f"attempts{recbench.rank}", "a") as attempts:
                first = attempts.tell() == 0
                attempts.write("x")
            if first and recbench.rank == 1:
                os._exit(1)
            recbench(healthy)
        @pytest.mark.parametrize("n", range(4))
        def test_seed(request, n):
            with open(f"order{dist.get_rank()}", "a") as order:
                print(n, request.config.getoption("randomly_seed"), file=order)
        """,
    )
    plugins = ["-p", "timeout", "-p", "randomly", "-p", "rerunfailures"]
    return project.run(*plugins, "--recbench-gate=counters")


def test_a_timeout_fails_its_own_test_alone(together):
    failed = [name for name, outcome in together.outcomes.items() if outcome != "passed"]
    assert failed == ["test_timeout"]
    assert "Timeout" in together.messages["test_timeout"]


def test_a_timeout_shows_the_stack_of_the_rank(together):
    assert together.text.index("Captured stack rank 1") < together.text.index("in stuck")


def test_a_benchmark_whose_rank_died_is_rerun(together):
    assert "1 rerun" in together.text
    assert together.verdicts() == {"test_flaky": "new"}


def test_ranks_follow_the_random_order_and_seed(together):
    seed = together.text.partition("--randomly-seed=")[2].split()[0]
    order = [f"{name[-2]} {seed}" for name in together.outcomes if name.startswith("test_seed")]
    assert together.project.read("order1").splitlines() == order


def test_starting_ranks_is_not_on_pytest_timeouts_clock(project):
    project.write(
        "conftest.py",
        """
        import os, signal, pytest
        from pytest_recbench.controller.groups.group import RankGroup
        spawn = RankGroup._spawn
        def checked(self):
            print("clock at the start:", signal.getitimer(signal.ITIMER_REAL)[0] > 0)
            spawn(self)
        RankGroup._spawn = checked
        def pytest_runtest_call():
            if "RANK" not in os.environ:
                print("clock in the test:", signal.getitimer(signal.ITIMER_REAL)[0] > 0)
        """,
    )
    write(project, "def test_a(): assert signal.getitimer(signal.ITIMER_REAL)[0] == 0")
    run = project.run("-p", "timeout", "--timeout=500", "-s")
    assert run.status == 0
    assert "clock at the start: False" in run.text
    assert "clock in the test: True" in run.text


def test_rank_code_is_covered(project):
    project.write("only_on_one.py", "def work():\n    return 1\n")
    write(project, "import only_on_one\ndef test_a():\n    dist.get_rank() and only_on_one.work()")
    run = project.run("-p", "pytest_cov", "--cov=only_on_one", "--cov-fail-under=100")
    assert run.status == 0
    assert [path.name for path in project.path.glob(".coverage*")] == [".coverage"]


def test_xdist_runs_plain_distributed_tests(project):
    write(
        project,
        """
        @pytest.mark.parametrize("n", range(6))
        def test_it(n): os._exit(1) if (n, dist.get_rank()) == (2, 1) else healthy()
        """,
    )
    run = project.run("-p", "xdist", "-n2")
    assert list(run.outcomes.values()).count("passed") == 5
    assert run.messages["test_it[2]"].startswith("rank 1 exited with status 1")


THREADS = """
import queue, threading, pytest
pytestmark = pytest.mark.recbench(world_size=1, budget=0.2)
work = queue.SimpleQueue()
threading.Thread(target=lambda: list(iter(work.get, None)), daemon=True).start()
def test_idle(recbench): recbench(int)
def test_woken(recbench): recbench(lambda: work.put(1))
"""


@pytest.mark.parametrize(("test", "found"), [("idle", False), ("woken", True)])
def test_a_thread_is_background_work_only_if_it_runs(project, test, found):
    """With xdist installed, pytest-rerunfailures has an idle one on every rank."""
    project.write("test_it.py", THREADS)
    project.run("-p", "xdist", "-p", "rerunfailures", "-k", test, "--debug=log")
    assert f"Background(has_background={found}" in project.read("log")
    assert f"Background(has_background={not found}" not in project.read("log")
