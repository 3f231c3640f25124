"""How ranks end, whichever way pytest does."""

import json
import signal
from pathlib import Path

import pytest
from support.project import wait_for
from support.ranks import is_gone, write


@pytest.fixture(
    scope="module",
    params=[signal.SIGINT, signal.SIGTERM, signal.SIGKILL],
    ids=lambda ending: ending.name,
)
def signalled(new_project, tmp_path_factory, request):
    """A project whose pytest got the signal during its second test. It has a TMPDIR of its own."""
    project, temp = new_project(), tmp_path_factory.mktemp("signalled")
    project.environment["TMPDIR"] = str(temp)
    write(
        project,
        """
        def test_finished(recbench): recbench(int)
        def test_running():
            __import__("tempfile").mkdtemp()
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(f"pids{dist.get_rank()}-{os.getpid()}-{os.getppid()}-{daemon.pid}", "w").close()
            time.sleep(600)
        """,
    )
    options = ["--recbench-update", "--recbench-gate=counters", "--recbench-json=report.json"]
    with project.start(*options) as controller:
        try:
            wait_for(lambda: len(list(project.path.glob("pids*"))) == 2)
            assert list(temp.glob("recbench-*"))
        finally:
            controller.send_signal(request.param)
    return project


def test_no_process_outlives_pytest(signalled):
    pids = [int(pid) for path in signalled.path.glob("pids*") for pid in path.name.split("-")[1:]]
    wait_for(lambda: all(map(is_gone, pids)), 120)


def test_no_temporary_file_outlives_pytest(signalled):
    wait_for(lambda: not list(Path(signalled.environment["TMPDIR"]).iterdir()), 120)


def test_the_report_holds_what_had_finished(signalled):
    report = json.loads(signalled.read("report.json"))
    assert (len(report["benchmarks"]), report["finished"]) == (1, False)


def test_baselines_of_what_had_finished_are_written(signalled):
    assert "test_finished" in "".join(signalled.baselines().values())


def test_a_rank_that_blocks_at_shutdown_is_killed_and_results_stand(project):
    write(
        project,
        """
        import atexit
        def test_a(recbench):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            atexit.register(time.sleep, 600)
            recbench(int)
        """,
    )
    run = project.run("--recbench-gate=counters")
    assert (run.status, run.verdicts()) == (0, {"test_a": "new"})
    assert "ranks 0, 1 did not exit cleanly" in run.text


def test_what_a_crashed_rank_had_started_is_gone_before_the_next_test(project):
    write(
        project,
        """
        def test_crash():
            daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(f"daemon-{daemon.pid}", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        def test_next():
            (daemon,) = (name for name in os.listdir() if name.startswith("daemon-"))
            assert not os.path.exists("/proc/" + daemon.removeprefix("daemon-"))
        """,
    )
    run = project.run("--recbench-cpus=1")
    assert run.outcomes == {"test_crash": "failure", "test_next": "passed"}, run
