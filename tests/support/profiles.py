"""Profiler traces with known contents. Times are in microseconds."""

from pytest_recbench.diagnosis.profiles import join_ranks, summarise
from pytest_recbench.diagnosis.timeline import Timeline
from pytest_recbench.diagnosis.traces import read_events


def event(name, start, duration, cat="cpu_op", tid=1, **args):
    fields = {"name": name, "ts": start, "dur": duration, "args": args}
    return {"ph": "X", "cat": cat, "pid": 1, "tid": tid, **fields}


def label(name, start, duration, tid=1):
    return event(name, start, duration, "user_annotation", tid)


def profile_of(*ranks, lines=()):
    timelines = [Timeline(read_events({"traceEvents": r}), lines, {"own"}) for r in ranks]
    return join_ranks([summarise(timeline, [(0, 100), (1, 300)]) for timeline in timelines])
