"""Finding the benchmarks that a paired run's control has, and that our side did not measure."""

import contextlib
from collections.abc import Container

from pytest_recbench.controller.expectations import RunPlan
from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.side import Side
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.ids import file_of
from pytest_recbench.protocol.launching import SandboxSpec
from pytest_recbench.records.device_types import CPU
from pytest_recbench.settings.vocabulary import Settings

_EVERY_TEST = "*"


def unmeasured_at_control(
    side: Side, plan: RunPlan, settled: Container[str], sandbox: SandboxSpec
) -> dict[str, str]:
    """By id, why each went unchecked. `side` collects all that pytest's arguments name.

    A test counts only if it does reach `recbench(step)` there, so that one which both sides skip
    does not fail every later change.
    """
    devices, found = plan.devices, {}
    try:
        collected = side.collect(Test("", devices.kind, 1, Settings().timeout, sandbox=sandbox))
    except RanksError as error:
        return {_EVERY_TEST: f"the other side's benchmarks could not be listed: {error.text}"}
    still_there = set(map(file_of, plan.collection.ids))
    for file in set(map(file_of, collected.broken)) - still_there:
        found[file] = "the other side cannot import this file, and this side has no test in it"
    for test_id, needs in collected.benchmarks.items():
        shape = (needs.device or devices.kind, needs.world_size or devices.count)
        test = Test(test_id, *shape, needs.timeout, sandbox=sandbox)
        can_run = not devices.shortage(test.device, test.world_size) and (
            test.device == devices.kind or test.device == CPU.name
        )
        why = None if test_id in settled else plan.why_unchecked(test_id)
        if why and can_run and _is_measured(side, test):
            found[test_id] = why
    return found


def _is_measured(side: Side, test: Test) -> bool:
    try:
        return bool(side.launch(test))
    except RanksError as error:
        # Of a test that crashes there, nobody can say that it is no benchmark.
        return error.outcome == "failed"
    finally:
        with contextlib.suppress(RanksError):
            side.teardown()
