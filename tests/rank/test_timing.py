"""What is measured on real ranks. The clock is virtual, so the figures are exact."""

import pytest


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.write(
        "test_it.py",
        """
        import itertools, sys, pytest, torch, torch.distributed as dist
        from virtual_time import clock
        pytestmark = pytest.mark.recbench(budget=1)

        def test_warmup(recbench, clock):
            times = itertools.chain([0.2], itertools.repeat(0.002))
            measured = recbench(lambda: clock.spend(next(times)), samples=10)
            assert measured.step_time == pytest.approx(0.002, rel=1e-3)

        def test_slow_rank(recbench, clock):
            def step():
                clock.spend(0.001 + 0.02 * (recbench.rank == 1))
                latest = torch.tensor(clock.now, dtype=torch.float64)
                dist.all_reduce(latest, dist.ReduceOp.MAX)
                clock.now = latest.item()  # as a real clock shows after waiting
            recbench(step)

        def test_independent_ranks(recbench, clock):
            clock.spend(100 * recbench.rank)
            recbench(lambda: clock.spend(0.01 * (1 + 3 * recbench.rank)), samples=10)

        def test_cycle(recbench, clock):
            times = itertools.cycle([0.01, 0.01, 0.04])
            recbench(lambda: clock.spend(next(times)), cycle=3, workload={"k": (1, 2)})

        def test_tiny(recbench, clock):
            recbench.settings.rows
            def step():
                with recbench.phase("all of it"):
                    clock.spend(20e-6)
            recbench(step)

        def test_debugger(recbench):
            sys.settrace(lambda *_: None)
            assert recbench(int).step_time is None
        """,
    )
    return project.run()


def test_the_figures_that_a_test_gets_back_are_right(run):
    assert run.status == 0


def test_warm_up_is_timed_apart(run):
    timing = run.results["test_warmup"]["timing"]
    assert timing["warmup_time"] > 0.2 > 10 * timing["p99"]


def test_throughput_counts_the_samples_of_every_rank(run):
    assert run.value("test_warmup", "throughput") == 2 * 10 / 0.002


def test_equal_ranks_have_no_straggler(run):
    assert run.results["test_warmup"]["straggler"] is None


def test_the_slowest_rank_sets_the_step_time(run):
    assert run.value("test_slow_rank", "step_time") == 0.021


def test_the_rank_that_others_wait_for_is_named(run):
    assert run.results["test_slow_rank"]["straggler"] == 1
    assert "test_slow_rank: rank 1 is the slowest: the others wait about 20.0 ms" in run.text


def test_ranks_that_never_meet_go_at_the_pace_of_the_slowest(run):
    assert run.value("test_independent_ranks", "throughput") == 2 * 10 / 0.04
    assert run.results["test_independent_ranks"]["straggler"] == 1


def test_the_step_time_of_a_cycle_is_its_mean(run):
    assert run.value("test_cycle", "step_time") == 0.02


def test_percentiles_show_the_slow_step_of_a_cycle(run):
    assert run.results["test_cycle"]["timing"]["p90"] == pytest.approx(0.04)


def test_the_workload_is_reported_as_json(run):
    assert run.results["test_cycle"]["workload"] == {"k": [1, 2]}


def test_a_tiny_step_is_timed_exactly(run):
    assert run.value("test_tiny", "step_time") == 20e-6


def test_only_the_settings_that_a_test_reads_are_reported(run):
    assert run.results["test_tiny"]["settings"] == {"rows": 10_000}
    assert run.results["test_cycle"]["settings"] == {}


def test_nothing_is_timed_under_a_debugger(run):
    assert "debugger" in run.results["test_debugger"]["unavailable"]["step_time"]


def test_the_window_is_synchronized_at_its_ends_only(project):
    project.write(
        "test_it.py",
        """
        from virtual_time import clock

        def test_queued_work(recbench, clock, monkeypatch):
            device, queue, drained = recbench._state.world.device, [], []
            def synchronize():
                drained.append(len(queue))
                clock.spend(sum(queue))
                queue.clear()
            monkeypatch.setattr(device, "synchronize", synchronize)
            monkeypatch.setattr(device, "asynchronous", True)
            measured = recbench(lambda: queue.append(0.005))
            assert round(measured.step_time, 6) == 0.005
            assert drained[-1] >= 8
        """,
    )
    assert project.run("--recbench-budget=1").outcomes == {"test_queued_work": "passed"}
