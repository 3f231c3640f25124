"""Each way of comparing, run on simulated sides."""

from dataclasses import replace
from pathlib import Path, PurePath

from pytest_recbench.cli.sources import as_baseline_files
from pytest_recbench.controller.trials.measured import MeasuredTrial
from pytest_recbench.controller.trials.trial import Changes, Reference
from pytest_recbench.gate.policy import Policy
from pytest_recbench.gate.results import build_result
from pytest_recbench.records.results import REPORT_FORMAT, ComparedWith, Report
from support.simulation import trial_options

MAIN = ComparedWith("revision", "main")


def measure(side, options):
    trial = MeasuredTrial(side.first_launch(), options)
    trial.begin()
    side.teardown()
    while trial.next_run:
        trial.take_run(None)
        side.teardown()
    return trial


def alone(side, **options):
    return build_result(measure(side, trial_options(**options)).trial_result())


def recorded(side, **options):
    options = trial_options(**options)
    updating = replace(options, rules=replace(options.rules, policy=Policy(updating=True)))
    result = build_result(measure(side, updating).trial_result())
    return as_baseline_files(Report(format=REPORT_FORMAT, benchmarks=[result]))


def reference(side, edited="model.py"):
    changes = Changes(Path("/"), "main", None, {PurePath(edited)}, (), ())
    return Reference("main", lambda: side, lambda: changes)


def stored(before, after, *, slowness=1.0, **options):
    """With baselines that are in no commit."""
    baselines = recorded(before, **options)
    after.machine.slowness = slowness
    return alone(after, baselines=baselines, **options)


def committed(before, after, *, slowness=1.0, edited="model.py", **options):
    baselines = recorded(before, in_repository=True, **options)
    after.machine.slowness = slowness
    return alone(after, baselines=baselines, reference=reference(before, edited), **options)


def live(before, after, **options):
    return alone(after, compared_with=MAIN, reference=reference(before), **options)


def sequential(before, after, **options):
    return live(before, after, why_sequential="they are large", **options)
