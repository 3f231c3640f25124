"""Small results, for tests that need no ranks."""

from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.policy import Rules
from pytest_recbench.gate.results import TrialResult, build_result
from pytest_recbench.records.baselines import METHOD, Baseline, Entry, Reading, TableSharding
from pytest_recbench.records.metrics import KINDS, METRICS
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BASELINES, Observations
from pytest_recbench.records.store import key_platform

PLATFORM = Platform(device="cpu", world_size=2, cpu="Acme 1", cores=8, threads=1)
VERSIONS = {"torch": "2.13.0", "torchrec": "1.8.0", "fbgemm": "1.8.0"}


def reading(name, value):
    if isinstance(value, Reading):
        return value
    launches = [] if METRICS[name].exact else [value] * 30
    sample = launches[:6] if name == "step_time" else []
    return Reading(value=value, unit=METRICS[name].unit, launches=launches, sample=sample)


def entry(
    *,
    settings=None,
    versions=VERSIONS,
    samples=None,
    profile=None,
    commit=None,
    **values,
):
    return Entry(
        method=METHOD,
        settings=settings or {},
        versions=versions,
        samples=samples,
        profile=profile,
        commit=commit,
        metrics={name: reading(name, value) for name, value in values.items()},
    )


def compare(old, new, *, recorded_on=PLATFORM, platform=PLATFORM, **rules):
    baselines = {kind: old and Baseline(old, key_platform(kind, recorded_on)) for kind in KINDS}
    return Comparison(new, platform, baselines, Rules(**rules))


def result(
    new,
    old=None,
    *,
    test_id="test_a.py::test_a",
    compared_with=BASELINES,
    ending=None,
    platform=PLATFORM,
    rules=None,
    **observations,
):
    comparison = compare(old, new, platform=platform, **rules or {})
    trial_result = TrialResult(test_id, comparison, Observations(**observations), compared_with)
    return build_result(trial_result, ending)


def plan(**tables):
    """Each table is given as its sharding and the rank of each of its shards."""
    return Reading.of_plan(
        {
            name: TableSharding(
                sharding=sharding, kernel="fused", ranks=sorted(set(ranks)), shards=len(ranks)
            )
            for name, (sharding, ranks) in tables.items()
        }
    )
