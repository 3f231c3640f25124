"""Following a step from line to line, on a clock that the step itself moves."""

import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from pytest_recbench.rank.instruments.call_sites import Places
from pytest_recbench.rank.instruments.python import LineTracer


@pytest.mark.parametrize("rounds", [300, 50_000])
def test_a_pause_after_a_long_loop_is_charged_to_its_own_line(monkeypatch, rounds):
    now = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0])
    places = Places(Path(__file__).parent)
    places.is_users = lambda name: name == "step.py"
    source = "def step():\n for _ in range(rounds):\n  now[0] += 50\n now[0] += 10**7\n return"
    namespace = {"now": now, "rounds": rounds}
    exec(compile(source, "step.py", "exec"), namespace)
    tracer = LineTracer(places)
    with tracer:
        namespace["step"]()
    spent = Counter()
    for (start, line), (end, _) in pairwise(tracer.marks):
        spent[line] += end - start
    assert spent["step.py", 4] == 10**7
    assert len(tracer.marks) < 4000
