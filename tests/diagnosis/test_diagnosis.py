import random

import pytest
from support.records import compare, entry

from pytest_recbench.diagnosis.symptoms import DiagnosisInput, diagnose
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.counts import Line, Site
from pytest_recbench.records.profiles import Activity, Profile


def activity(kind, phase, name="", ms=1.0, code="model(x)", **others):
    fields = {"place": "train.py:9", "calls": 1, "allocated": 0, "kept": 0, "rank": None}
    fields |= {"operators": {}, "seconds": ms / 1000, **others}
    return Activity(kind=kind, phase=phase, name=name, code=code, **fields)


def changed(activity, **fields):
    return activity.model_copy(update=fields)


USUAL = [
    *(activity("compute", p, f"top.{n}") for n in range(8) for p in ("dense forward", "backward")),
    activity("compute", "optimizer", ms=2, operators={"add_": 0.002}),
    activity("communication", "backward", "all_reduce", ms=2),
]


def profiled(activities, seed, pace=1.0, torch="2.13.0", growth=0.0, state=None, **metrics):
    noise = random.Random(seed)
    timed = [changed(a, seconds=a.seconds * pace * noise.uniform(0.92, 1.08)) for a in activities]
    profile = Profile(
        steps=20, breakdown=timed, own_time=[0.018 * pace] * 2, growth=growth, state=state or {}
    )
    return entry(versions={"torch": torch}, profile=profile, **metrics)


def why(activities, before=None, step_time=0.025, usual=USUAL, **changes):
    old = profiled(usual, 0, step_time=0.02, **before or {})
    new = profiled(activities, 1, step_time=step_time, **changes)
    return list(map(str, diagnose(compare(old, new), DiagnosisInput())))


def counted(unit, *lines):
    """Each line is its number, its code, and what it does."""
    sites = [
        Site(line=Line(file="train.py", number=number, code=code), parts=parts)
        for number, code, parts in lines
    ]
    return Reading(value=sum(site.total for site in sites), unit=unit, sites=sites)


def replaced(index, **fields):
    return [changed(a, **fields) if at == index else a for at, a in enumerate(USUAL)]


@pytest.mark.parametrize("pace", [0.7, 1.0, 1.4])
@pytest.mark.parametrize(
    ("activities", "first"),
    [
        ([*USUAL, activity("host", "other", ms=5, code="sleep(1)")], "Python (+"),
        ([*USUAL, activity("host", "load", ms=5, rank=1)], "rank 1 straggles: Python in load"),
        (replaced(6, seconds=0.006), "layer top.3 in dense forward and backward (+"),
        (replaced(16, seconds=0.007, operators={"sqrt": 0.004}), "the optimizer: sqrt (+"),
        (replaced(17, seconds=0.007), "all_reduce in backward (+"),
    ],
)
def test_the_cause_leads_however_fast_the_machine_is(activities, first, pace):
    lines = why(activities, pace=pace)
    assert lines[0].startswith(first)
    assert "% of the slowdown" in lines[0]
    assert " at train.py:9: " in lines[0]
    assert len(lines) == 1, "and nothing innocent is named"


def test_an_exact_cause_leads_even_if_it_takes_no_time():
    calls = counted("calls", (9, "dist.barrier()", {"barrier": 1}))
    assert why(USUAL, {"collective_calls": 0}, step_time=0.02, collective_calls=calls) == [
        "an extra barrier (+1 call) at train.py:9: dist.barrier()"
    ]


def test_more_arithmetic_alone_gets_a_whole_sentence():
    old, new = (counted("FLOP", (9, "model(x)", {"mm": flops})) for flops in (1e6, 3e6))
    assert why(USUAL, {"flops": old}, step_time=0.04, flops=new) == [
        "more arithmetic, in mm (+2.0 MFLOP) at train.py:9: model(x)"
    ]


def test_a_line_that_was_only_edited_is_not_blamed():
    old = counted("reads", (3, "log(x)", {"item": 20}))
    new = counted("reads", (5, "log(y)", {"item": 20}), (6, "loss.item()", {"item": 1}))
    assert why(USUAL, {"host_reads": old}, step_time=0.02, host_reads=new) == [
        "a host read: item (+1 read) at train.py:6: loss.item()"
    ]


def test_a_line_has_one_figure_for_all_the_library_lines_that_it_reaches():
    line = Line(file="train.py", number=6, code="log(loss)")
    sites = [
        Site(line=line, library=Line(file="log.py", number=n, code=code), parts={"item": 1})
        for n, code in enumerate(["a.item()", "b.item()"], 1)
    ]
    reads = Reading(value=2, unit="reads", sites=sites)
    assert why(USUAL, {"host_reads": 0}, step_time=0.02, host_reads=reads) == [
        "a host read: item (+2 reads) at train.py:6: log(loss) (within log.py:1)"
    ]


def test_a_line_that_explains_part_of_a_rise_says_so():
    reads = counted("reads", (5, "log(x)", {"item": 9}), (6, "loss.item()", {"item": 1}))
    assert why(USUAL, {"host_reads": 0}, step_time=0.02, host_reads=reads) == [
        "a host read: item (+9 of +10 reads) at train.py:5: log(x)"
    ]


def test_the_milliseconds_are_those_that_were_measured():
    slow_under_the_profiler = activity("communication", "other", "all_reduce", ms=7.1)
    (line,) = why([*USUAL, slow_under_the_profiler], step_time=0.0231)
    assert "(+3.1 ms, 100% of the slowdown)" in line


def test_a_layer_that_the_baseline_had_no_room_for_is_not_blamed():
    layers = [activity("compute", "dense forward", f"top.{n}", ms=0.1) for n in range(151)]
    assert "top.150" not in "".join(why(layers[1:], usual=layers[:150], step_time=0.0225))


def test_without_evidence_it_lists_what_else_changed():
    edited = [changed(a, code="model(y)", place="train.py:20") for a in USUAL]
    lines = why(edited, pace=1.25, torch="2.14.0", state={"GPU throttling": "heat"})
    assert lines == ["upgraded: torch 2.13.0 → 2.14.0", "GPU throttling: none → heat"]


def test_a_peak_that_keeps_rising_is_called_a_leak():
    lines = why(USUAL, {"peak_memory": 1e8}, step_time=0.02, peak_memory=2e8, growth=2**20)
    assert lines == ["a memory leak: the peak rises by 1.0 MiB with every step"]
