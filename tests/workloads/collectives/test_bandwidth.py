"""Bandwidth and overlap, on a network whose time is virtual."""

import pytest

from pytest_recbench.workloads.collectives.exchanges import bus_factor

TIMED = """
import pytest, torch, torch.distributed as dist
from virtual_time import clock
pytestmark = pytest.mark.recbench(budget=0.3, gate="bus_bandwidth")

@pytest.fixture
def slow_network(clock, monkeypatch):
    real = dist.all_to_all_single

    class Pending:
        def __init__(self, *args):
            self.work, self.due = real(*args), clock.now + {seconds}
            args[-1] or self.wait()

        def wait(self):
            self.work and self.work.wait()
            clock.now = max(clock.now, self.due)

    monkeypatch.setattr(dist, "all_to_all_single", Pending)
    monkeypatch.setattr(torch, "mm", lambda *args, out: clock.spend(0.01))

@pytest.mark.recbench(collective="all_to_all", size="1MB")
def test_alone(recbench, slow_network, collective):
    measured = recbench(collective)
    assert measured.bus_bandwidth == pytest.approx(measured.algorithm_bandwidth / 2)

@pytest.mark.recbench(collective="all_to_all", size=8, overlap="matmul", gate="step_time")
def test_beside(recbench, slow_network, collective):
    assert recbench(collective).overlap == pytest.approx(1, abs=0.001)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write("test_it.py", TIMED.format(seconds=0.02))
    return project.run("--recbench-update")


def test_the_test_gets_back_its_bus_bandwidth_and_overlap(run):
    assert run.status == 0


def test_bandwidth_is_the_size_over_the_time(run):
    alone = run.results["test_alone"]
    assert alone["metrics"]["algorithm_bandwidth"]["value"] == pytest.approx(1e6 / 0.02)
    assert alone["timing"]["p99"] == pytest.approx(0.02)


def test_the_table_shows_both_bandwidths(run):
    assert "50.0 MB/s  25.0 MB/s" in run.text


def test_overlap_is_shown_with_the_times_that_it_comes_from(run):
    assert "alone all_to_all 20.0 ms, matmul 10.0 ms; together 20.0 ms: 100% overlap" in run.text


def test_a_slower_network_fails(project, run):
    project.continue_from(run)
    project.write("test_it.py", TIMED.format(seconds=0.08))
    message = project.run("-k", "alone").messages["test_alone"]
    assert message.startswith("regressed: bus_bandwidth 25.0 MB/s → 6.2 MB/s")


def test_bus_factors_are_those_of_nccl_tests():
    factors = {"all_reduce": 1.75, "all_to_all": 0.875, "all_gather": 0.875}
    factors |= {"reduce_scatter": 0.875, "reduce": 1, "broadcast": 1}
    assert {name: bus_factor(name, 8) for name in factors} == factors
