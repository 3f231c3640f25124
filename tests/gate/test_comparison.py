import pytest
from support.records import PLATFORM, VERSIONS, compare, entry, plan, result

from pytest_recbench.gate.updates import revised
from pytest_recbench.gate.verdicts import verdict
from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.counts import Site
from pytest_recbench.records.metrics import METRICS
from pytest_recbench.records.platform import Platform

UPGRADED = {**VERSIONS, "torch": "2.14.0"}


def verdicts(comparison):
    return {name: metric.verdict for name, metric in comparison.metrics.items()}


def timed(value, calibration=1.0, scatter=0.0, busy=1.0):
    sample = [value * (1 + scatter * sign) for sign in (-1, 1) * 3]
    step_time = Reading(
        value=value, unit="s", launches=[value], sample=sample, calibration=calibration
    )
    return entry(step_time=step_time, cpu_time=busy * value)


@pytest.mark.parametrize(
    ("estimate", "low", "high", "expected"),
    [
        (0.10, 0.06, 0.14, "regressed"),
        (0.10, 0.04, 0.16, "inconclusive"),
        (0.06, 0.04, 0.08, "inconclusive"),
        (0.04, -0.01, 0.09, "unchanged"),
        (0.00, -0.11, 0.11, "inconclusive"),
        (-0.10, -0.16, -0.04, "unchanged"),
        (-0.10, -0.14, -0.06, "improved"),
    ],
)
def test_the_verdict_rule(estimate, low, high, expected):
    assert verdict(estimate, low, high, 0.05) == expected


@pytest.mark.parametrize(
    ("estimate", "low", "expected"),
    [(0.10, 0.01, "regressed"), (0.10, -0.01, "inconclusive"), (0.04, 0.01, "inconclusive")],
)
def test_at_the_end_a_step_that_is_surely_slower_fails_by_its_estimate(estimate, low, expected):
    assert verdict(estimate, low, 0.2, 0.05, final=True) == expected


def test_each_test_has_its_own_tolerance():
    for tolerance, expected in ((0.03, "regressed"), (0.5, "unchanged")):
        found = compare(
            entry(step_time=1), entry(step_time=1.3), tolerance={"step_time": tolerance}
        )
        assert verdicts(found) == {"step_time": expected}


def test_lower_throughput_is_worse():
    metric = compare(*(entry(throughput=n, step_time=1 / n) for n in (100, 50))).metrics[
        "throughput"
    ]
    assert (metric.verdict, metric.change) == ("regressed", pytest.approx(-0.5))
    assert metric.interval[0] < -0.5 < metric.interval[1]


@pytest.mark.parametrize(
    ("old", "new", "tolerance", "expected"),
    [
        (100, 101, 0.01, "unchanged"),
        (100, 102, 0.01, "regressed"),
        (100, 98, 0.01, "improved"),
        (100, 100, 0, "unchanged"),
        (0, 0, 0.01, "unchanged"),
        (0, 1, 0.01, "regressed"),
    ],
)
def test_counters_are_exact(old, new, tolerance, expected):
    found = compare(entry(ops=old), entry(ops=new), tolerance={"ops": tolerance})
    assert verdicts(found) == {"ops": expected}


def test_collectives_show_calls_and_bytes_together():
    def sending(calls, size):
        return entry(
            collective_calls=Reading(value=calls, unit="calls", parts={"all_reduce": calls}),
            collective_bytes=Reading(value=size, unit="B", parts={"all_reduce": size}),
        )

    metrics = compare(sending(2, 2**20), sending(3, 5 * 2**20)).metrics
    assert metrics["collective_calls"].detail == ["all_reduce 2 → 3 calls, +4.0 MiB"]


def test_a_changed_plan_fails_and_names_the_table():
    old, new = (entry(plan=plan(t=("table_wise", [rank]))) for rank in (0, 1))
    metric = compare(old, new).metrics["plan"]
    assert (metric.verdict, metric.detail) == (
        "regressed",
        ["t: table_wise, fused, rank 0 → table_wise, fused, rank 1"],
    )


@pytest.mark.parametrize("field", ["cpu", "gpu"])
def test_other_hardware_has_incomparable_time_and_compared_counters(field):
    here = Platform(device="cuda", world_size=2, gpu="G1", cpu="C1", cores=8)
    there = here.model_copy(update={field: "Other"})
    old, new = entry(step_time=1, ops=1), entry(step_time=9, ops=9)
    found = compare(old, new, recorded_on=there, platform=here)
    assert verdicts(found) == {"step_time": "incomparable", "ops": "regressed"}
    assert found.metrics["step_time"].detail[0].startswith(f"{field} 'Other' → ")
    assert bool(found.notes()) == (field == "gpu")


def test_the_platform_holds_no_host_name_or_clock_speed():
    assert set(Platform.model_fields) == {
        *("device", "world_size", "hosts", "gpu", "cpu", "cores", "threads", "simulated")
    }


@pytest.mark.parametrize("other", [{"device": "cuda", "gpu": "G"}, {"world_size": 4}])
def test_other_devices_or_world_sizes_are_never_compared(other):
    both = entry(step_time=1, ops=1)
    found = compare(both, both, recorded_on=PLATFORM.model_copy(update=other))
    assert set(verdicts(found).values()) == {"incomparable"}


def test_an_upgrade_is_named_and_only_operator_counts_go_ungated():
    names = ["step_time", "peak_memory", "collective_bytes", "ops"]
    found = compare(
        entry(**dict.fromkeys(names, 1)), entry(versions=UPGRADED, **dict.fromkeys(names, 2))
    )
    assert [name for name, metric in found.metrics.items() if metric.gated] == names[:3]
    assert found.notes() == ["versions differ: torch 2.13.0 → 2.14.0"]


def test_another_build_of_the_same_release_is_no_upgrade():
    found = compare(entry(ops=1), entry(ops=2, versions={**VERSIONS, "torch": "2.13.0+cpu"}))
    assert found.metrics["ops"].gated


@pytest.mark.parametrize(
    ("now", "failing"),
    [
        ({"step_time": 2, "flops": 2, "collective_calls": 1, "samples": 16}, []),
        ({"step_time": 0.5, "flops": 0.5, "collective_calls": 1, "samples": 4}, []),
        ({"step_time": 0.8, "flops": 0.5, "collective_calls": 1, "samples": 4}, ["step_time"]),
        ({"step_time": 2, "flops": 2, "collective_calls": 3, "samples": 16}, ["collective_calls"]),
    ],
)
def test_a_step_of_another_size_is_judged_per_sample(now, failing):
    old = entry(step_time=1, flops=1, collective_calls=1, samples=8)
    assert result(entry(**now), old).failing == failing


@pytest.mark.parametrize(("value", "changes"), [(8, []), (9, ["pooling_factor 8 → 9"])])
def test_a_setting_that_the_baseline_predates_applies_at_its_default(value, changes):
    old = entry(ops=1, settings={"rows": 5, "model": "dlrm"})
    new = entry(ops=1, settings={"model": "dlrm", "rows": 5, "pooling_factor": value})
    assert compare(old, new).workload_changes == changes


@pytest.mark.parametrize(
    ("time", "failing"), [(0.9, []), (1.0, []), (1.06, ["ops"]), (1.5, ["step_time"])]
)
def test_more_operators_fail_only_where_the_clock_leaves_a_slowdown_open(time, failing):
    assert result(entry(step_time=time, ops=2), entry(step_time=1, ops=1)).failing == failing


@pytest.mark.parametrize(
    ("metric", "verdict"), [("allocated_bytes", "unchanged"), ("peak_tensor_bytes", "improved")]
)
def test_only_time_or_memory_improves_a_timed_benchmark(metric, verdict):
    old, new = (entry(step_time=1, **{metric: size}) for size in (2**30, 2**29))
    assert result(new, old).verdict == verdict


@pytest.mark.parametrize(("now", "expected"), [(0.9, "unchanged"), (1.3, "regressed")])
def test_set_up_fails_once_it_has_grown_by_its_least_change(now, expected):
    assert verdicts(compare(entry(setup_time=0.1), entry(setup_time=now))) == {
        "setup_time": expected
    }


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        (timed(1.01), "unchanged"),
        (timed(1.1), "regressed"),
        (timed(1.0, scatter=0.05), "inconclusive"),
        (timed(1.5, scatter=0.05), "inconclusive"),
        (timed(2.0, scatter=0.05), "regressed"),
        (timed(2.2, scatter=0.5), "regressed"),
        (timed(1.5, calibration=1.5), "inconclusive"),
        (
            timed(3.8, calibration=3, scatter=0.3, busy=0.26),
            "inconclusive",
        ),  # Others take the cores.
        (timed(1.0, calibration=0.5), "unchanged"),
    ],
)
def test_stored_times_are_as_sure_as_their_samples_are_quiet(now, expected):
    assert compare(timed(1.0), now).metrics["step_time"].verdict == expected


@pytest.mark.parametrize(
    "now", [timed(1.2, scatter=0.01, busy=0.01), timed(1.5, calibration=1.5, busy=0.01)]
)
def test_the_speed_of_the_cores_does_not_excuse_a_step_that_waits(now):
    assert compare(timed(1.0, busy=0.01), now).metrics["step_time"].verdict == "regressed"


@pytest.mark.parametrize(("reused", "expected"), [(False, "regressed"), (True, "inconclusive")])
def test_a_set_up_cannot_fail_against_one_that_a_cache_may_have_shortened(reused, expected):
    old = entry(setup_time=Reading(value=0.04, unit="s", launches=[0.04], reused=reused))
    assert verdicts(compare(old, entry(setup_time=2.5))) == {"setup_time": expected}


def test_an_update_of_changed_code_rewrites_counters_that_have_not_moved():
    old, new = entry(ops=1, commit="a"), entry(ops=1, commit="b")
    assert revised(old, result(new), "counters") == old
    assert revised(old, result(new, code_changed=True), "counters").commit == "b"


def test_a_rewritten_entry_gets_todays_lines_for_a_count_that_is_the_same():
    old, new = (Reading(value=1, unit="ops", sites=[Site(parts={op: 1})]) for op in ("mm", "add"))
    before = entry(ops=old)
    assert revised(before, result(entry(ops=new)), "counters") == before
    rewritten = revised(before, result(entry(ops=new), code_changed=True), "counters")
    assert rewritten.metrics["ops"].sites == new.sites


def test_creep_is_not_absorbed_by_updates():
    stored = entry(step_time=1.0)
    assert revised(stored, result(entry(step_time=1.04)), "timings") == stored
    for update in range(1, 6):
        now = entry(step_time=1.04**update)
        notes = compare(stored, now).notes()
        stored = revised(stored, result(now), "timings")
    assert notes == ["step_time is +21.7% on its first baseline, 1.0 s"]


def test_an_update_replaces_what_moved_and_keeps_the_rest():
    old = entry(ops=1000, flops=5, host_reads=3)
    new = revised(old, result(entry(ops=1001, flops=9)), "counters")
    values = {name: reading.value for name, reading in new.metrics.items()}
    assert values == {"ops": 1000, "flops": 9, "host_reads": 3}
    assert revised(old, result(entry(ops=1)), "timings") is None


def test_an_update_accepts_what_fails_under_a_tolerance_that_equals_the_default():
    old, new = (
        entry(ops=Reading(value=100 + views, unit="ops", costly_by_rank=[100])) for views in (0, 50)
    )
    failed = result(new, old, rules={"tolerance": {"ops": METRICS["ops"].default_tolerance}})
    assert failed.failing == ["ops"]
    assert revised(old, failed, "counters").metrics["ops"].value == 150


def test_an_update_after_an_upgrade_gates_operators_again():
    now = entry(ops=1001, versions=UPGRADED)
    metric = compare(revised(entry(ops=1000), result(now), "counters"), now).metrics["ops"]
    assert (metric.gated, metric.baseline) == (True, 1001)
