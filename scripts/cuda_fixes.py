"""Undo each mend of the CUDA path in a copy, and see that the stand-in shows it.

    python scripts/cuda_fixes.py [NAME...]             its tests must fail
    python scripts/cuda_fixes.py --selftest [NAME...]  `recbench selftest --gpus 2` must fail

Under --selftest the name `nothing` undoes nothing, and so must pass.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass

from scratch import scratch_checkout


@dataclass(frozen=True)
class Fix:
    file: str
    mended: str
    broken: str
    tests: tuple[str, ...]
    """Each must fail, as `file::test` in tests/cuda."""
    checks: tuple[str, ...] = ()
    """The self-test's checks that must go wrong."""


FIXES = {
    "fresh-processes": Fix(
        "controller/trials/measured.py",
        "            self.move_to_fresh_processes(*launches)",
        "            pass",
        (
            "test_steps.py::test_a_step_is_timed_in_a_process_that_never_ran_a_profiler",
            "test_steps.py::test_peak_memory_is_the_devices_without_an_earlier_tests_workspaces",
        ),
        ("speed after counting", "an allocation"),
    ),
    "shared-groups": Fix(
        "rank/leftovers.py",
        "self._world.device.free_workspaces()",
        "pass",
        ("test_rounds.py::test_an_update_starts_at_most_ten_groups",),
    ),
    "attribution": Fix(
        "diagnosis/timeline.py",
        "                    step = launching_step",
        "                    pass",
        ("test_baselines.py::test_a_kernels_time_goes_to_the_line_and_the_step_that_launched_it",),
        ("its line",),
    ),
    "no-launch": Fix(
        "rank/devices.py",
        'if launches or "cudaDeviceSynchronize" in calls:',
        "if launches:",
        (
            "test_communication.py::test_a_rank_that_launches_nothing_is_not_taken_for_missing_cupti",
        ),
    ),
    "copy-in-place": Fix(
        "workloads/torchrec/data.py",
        '        data_copy_stream: torch.cuda.Stream | None = None,\n    ) -> "Batch":',
        '    ) -> "Batch":\n        data_copy_stream = None',
        ("test_workloads.py::test_a_pipeline_can_copy_batches_in_place",),
    ),
    "warnings": Fix(
        "rank/main.py",
        "preloading.import_libraries(job.libraries)",
        "pass",
        ("test_workloads.py::test_the_stack_loads_when_deprecation_warnings_are_errors",),
    ),
    "graphed-device-time": Fix(
        "rank/cuda_graphs.py",
        "self._advance if self._waits else None",
        "None",
        ("test_communication.py::test_a_collectives_device_time_leaves_out_the_launch_and_wait",),
    ),
    "side-stream": Fix(
        "rank/instruments/timer.py",
        "unseen * number / strides",
        "unseen * (number == strides)",
        ("test_steps.py::test_work_on_a_side_stream_is_shared_among_its_steps",),
    ),
    "temporaries": Fix(
        "rank/instruments/meters.py",
        "on_device += in_graph",
        "pass",
        ("test_baselines.py::test_peak_memory_includes_a_graphs_temporaries",),
    ),
    "ring": Fix(
        "workloads/fixtures.py",
        "batch.pin_memory() for batch in make_ring(state)",
        "batch.to('cpu').pin_memory() for batch in request.getfixturevalue('_recbench_batches')",
        ("test_workloads.py::test_a_pipelines_batches_take_no_memory_on_the_device",),
    ),
    "idle-clock": Fix(
        "rank/instruments/device_state.py",
        "        state |= monitor(uuid).describe()",
        "        (m := monitor(uuid)).forget(), m.sample(), state.update(m.describe())",
        ("test_baselines.py::test_the_clock_is_that_of_the_busy_gpu",),
    ),
    "loopback": Fix(
        "rank/world.py",
        'os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")',
        "pass",
        ("test_steps.py::test_nccl_listens_on_loopback_alone",),
    ),
    "key-value": Fix(
        "workloads/torchrec/plan_checks.py",
        "and not _has_key_value_store()",
        "and False",
        ("test_workloads.py::test_a_kernel_that_the_published_fbgemm_lacks_is_refused_by_name",),
    ),
}
NOTHING = Fix("version.py", "__version__ =", "__version__ =", ())


def run(command, copy, environment):
    options = {"cwd": copy, "env": environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, "-m", *command], **options)


def tests_fail(fixes, copy, environment):
    tests = [f"tests/cuda/{test}" for fix in fixes for test in fix.tests]
    output = run(["pytest", "-q", "-rf", "-m", "not gpu", *tests], copy, environment).stdout
    failed = re.findall(r"^FAILED (tests/cuda/[\w.:]+)", output, re.MULTILINE)
    print(*re.findall(r"^E   +\w.*", output, re.MULTILINE), sep="\n")
    return set(failed) == set(tests), f"these did not fail: {set(tests) - set(failed)}"


def selftest_notices(fixes, copy, environment):
    path = os.pathsep.join([environment["PYTHONPATH"], str(copy / "tests")])
    command = ["support.cuda_stand_in", sys.executable, "-m", "pytest_recbench", "selftest"]
    done = run([*command, "--gpus", "2"], copy, environment | {"PYTHONPATH": path})
    print(done.stdout)
    wrong = set(re.findall(r"^  WRONG +(.+?)  ", done.stdout, re.MULTILINE))
    expected = {check for fix in fixes for check in fix.checks}
    return (done.returncode, wrong) == (bool(expected), expected), done.stderr


def is_noticed(fixes, notices):
    start = time.monotonic()
    with scratch_checkout() as (copy, environment):
        for name, fix in fixes.items():
            path = copy / "pytest_recbench" / fix.file
            if path.read_text().count(fix.mended) != 1:
                sys.exit(f"{fix.file} has changed, so say in {__file__} how to undo {name} now")
            path.write_text(path.read_text().replace(fix.mended, fix.broken))
        noticed, output = notices(fixes.values(), copy, environment)
    outcome = "as expected" if noticed else f"NOT AS EXPECTED\n{output}"
    print(f"undoing {', '.join(fixes)}, in {time.monotonic() - start:.0f} s: {outcome}", flush=True)
    return noticed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--selftest", action="store_true")
    parser.add_argument("--together", action="store_true", help="undo them in one copy")
    parser.add_argument("names", nargs="*", metavar="NAME")
    given = parser.parse_args()
    fixes, notices = FIXES, tests_fail
    if given.selftest:
        fixes = {"nothing": NOTHING} | {name: fix for name, fix in FIXES.items() if fix.checks}
        notices = selftest_notices
    if unknown := set(given.names) - fixes.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(fixes)}")
    chosen = {name: fixes[name] for name in given.names or fixes}
    groups = [chosen] if given.together else [{name: fix} for name, fix in chosen.items()]
    outcomes = [is_noticed(group, notices) for group in groups]
    return not all(outcomes)


if __name__ == "__main__":
    sys.exit(main())
