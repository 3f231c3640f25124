"""Recording the time between collectives, and replaying it."""

import json

import pytest

from pytest_recbench.workloads.collectives.formats.reading import read_trace

SKEWED = """
import time, torch, torch.distributed as dist

def test_skewed(recbench):
    tensor = torch.ones(8)

    def step():
        time.sleep(0.3 * dist.get_rank())
        dist.all_reduce(tensor)
        work = dist.all_reduce(tensor, async_op=True)
        time.sleep(0.02)
        work.wait()
        time.sleep(0.01)

    recbench(step)
"""
REPLAYS = """
import pytest, time

@pytest.mark.recbench(trace={path!r}, gaps=[False, True])
def test_replay(recbench, replay, monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "perf_counter", lambda: sum(slept))
    replay()
    monkeypatch.undo()
    open(f"slept-{{recbench.settings.gaps}}-{{recbench.rank}}", "w").write(str(sum(slept)))
"""
CALL = {"comms": "all_reduce", "in_msg_size": 4, "out_msg_size": 4, "dtype": "float"}


@pytest.fixture(scope="module")
def recording(new_project):
    project = new_project()
    project.write("test_it.py", SKEWED)
    project.run("--recbench-gate=counters", "--recbench-record=traces").assert_endings({})
    (path,) = project.path.glob("traces/*")
    return path


def gaps_of_first_step(path, rank):
    calls = [call for call in read_trace(path, 2)[0].ranks[rank] if call.step == 0]
    return [*(call.gap for call in calls), calls[-1].gap_after]


def test_work_before_a_call_before_a_wait_and_at_the_end_is_recorded(recording):
    first, *_, overlapped, rest = gaps_of_first_step(recording, 1)
    assert (first > 0.29, overlapped > 0.019, rest > 0.009) == (True, True, True)


def test_waiting_for_a_late_rank_is_no_gap(recording):
    assert sum(gaps_of_first_step(recording, 0)) < sum(gaps_of_first_step(recording, 1)) / 2


def test_each_rank_pauses_for_its_own_gaps_and_only_when_asked(project, recording):
    project.write("test_it.py", REPLAYS.format(path=str(recording)))
    project.run("--recbench-gate=counters").assert_endings({})
    for rank in (0, 1):
        recorded = sum(gaps_of_first_step(recording, rank))
        assert float(project.read(f"slept-True-{rank}")) == pytest.approx(recorded)
        assert float(project.read(f"slept-False-{rank}")) == 0


def test_params_start_times_become_gaps(tmp_path):
    starts = [1_700_000_000_000_000_000 + offset for offset in (0, 2_000_000, 1_500_000)]
    path = tmp_path / "rank0.json"
    path.write_text(json.dumps([{**CALL, "startTime_ns": start} for start in starts]))
    calls = read_trace(path, 2)[0].ranks[0]
    assert [call.gap for call in calls if call.op != "wait"] == [0, 0.002, 0]


def test_gaps_of_a_trace_without_times_are_refused(project):
    project.write("rank0.json", json.dumps([CALL]))
    project.write("bench_it.yaml", "trace: rank0.json\ngaps: true")
    (message,) = project.run("--recbench-gate=counters").messages.values()
    assert "rank0.json has no times" in message


def test_a_param_wait_comes_after_the_work_that_overlaps_its_call(tmp_path):
    entries = [{**CALL, "req": 0}, {"comms": "wait", "req": 0}, {**CALL, "req": 1}]
    timed = [
        {**one, "startTime_ns": ms * 10**6} for one, ms in zip(entries, (0, 10, 11), strict=True)
    ]
    (tmp_path / "rank0.json").write_text(json.dumps(timed))
    calls = read_trace(tmp_path / "rank0.json", 2)[0].ranks[0]
    assert [call.gap for call in calls] == [0, 0.01, 0.001]


def test_silent_steps_at_the_end_of_a_cycle_are_gaps_and_untimed_setup_is_none(project):
    project.write(
        "test_it.py",
        """
        import itertools, time, torch, torch.distributed as dist

        def test_it(recbench, monkeypatch):
            tensor, steps, slept, clock = torch.ones(8), itertools.count(), [], time.perf_counter
            monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(slept))

            def step():
                if next(steps) % 4 == 0:
                    dist.all_reduce(tensor)
                slept.append(10)

            recbench(step, setup=lambda: slept.append(100), cycle=4)
        """,
    )
    project.run("--recbench-gate=counters", "--recbench-record=traces").assert_endings({})
    (path,) = project.path.glob("traces/*")
    trace = read_trace(path, 2)[0]
    total = sum(call.gap + call.gap_after for call in trace.ranks[0])
    assert total / trace.steps == pytest.approx(10, abs=1)
