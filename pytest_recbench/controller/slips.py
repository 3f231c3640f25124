"""Mistakes in a test's settings that show only once it has run."""

from collections.abc import Iterator

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.gate.gaps import why_absent
from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.gate.results import Evidence
from pytest_recbench.records.metrics import METRICS, PHASE
from pytest_recbench.settings.vocabulary import Settings

_SHORTEST_USEFUL_BUDGET = 1.0


def remarks_on_settings(settings: Settings, launch: LaunchData) -> Iterator[str]:
    """Raises if the test is to be gated on a metric that does not exist."""
    if launch.platform.simulated:
        return
    if launch.turns and settings.budget < _SHORTEST_USEFUL_BUDGET:
        yield (
            f"budget={settings.budget:g} is the seconds to spend measuring, and no limit on the "
            'step; for that, write limits={"step_time": "50ms"}'
        )
    known = {*METRICS, *(name for rank in launch.recorded for name in rank)}
    for setting in ("gate", "limits", "tolerance"):
        for name in getattr(settings, setting) or ():
            if name in known or name.startswith(PHASE):
                continue
            problem = f"{setting}: {unknown_name('metric', name, known)}"
            # A tolerance may be meant for other tests, and one that is unused lets nothing pass.
            if setting != "tolerance":
                raise RecbenchError(problem)
            yield problem


def check_gate(evidence: Evidence) -> None:
    """Raise if `gate` names a metric that the benchmark lacks, and so would check nothing."""
    comparison, seen = evidence.comparison, evidence.observations
    taken = {*comparison.metrics, *seen.unavailable}
    for name in comparison.own_rules.gate or ():
        is_due = "step_time" in comparison.metrics or (name in METRICS and METRICS[name].exact)
        if is_due and name not in taken and not comparison.platform.simulated:
            raise RecbenchError(f"gate: {name} was not taken: {why_absent(name, comparison, seen)}")
