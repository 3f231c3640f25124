"""Hosts that Monarch starts: its real local processes, and Slurm through stand-ins."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.hosts import Hosts
from support.project import TIMEOUT, wait_for
from support.ranks import is_gone, write

from pytest_recbench.controller.groups import monarch
from pytest_recbench.controller.groups.hosts import Devices

MONARCH = ["--recbench-hosts=2", "--recbench-launcher=monarch"]
SLURM_STAND_IN = Path(__file__).parents[2] / "support/slurm_stand_in.py"
WAITING = """
def wait(name):
    open(f"{name}-{os.environ['RANK']}-{os.getpid()}", "w").close()
    while not os.path.exists("go"):
        healthy()
        time.sleep(0.05)
def test_first(): wait("first")
def test_second(): wait("second")
def test_last(): healthy()
"""


@pytest.fixture(scope="module")
def temp():
    """Monarch puts Unix sockets in TMPDIR, and pytest's folders have too long paths for those."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def started(project, *options):
    with project.start(*MONARCH, "--recbench-cpus=2", "--junitxml=junit.xml", *options) as process:
        try:
            yield process
        finally:
            process.kill()


def rank_1(project, test):
    """Waits until both ranks are in that test."""
    wait_for(lambda: len(list(project.path.glob(f"{test}-*"))) == 2)
    return psutil.Process(int(next(project.path.glob(f"{test}-1-*")).name.rpartition("-")[2]))


def above(process, word):
    return next(one for one in process.parents() if word in " ".join(one.cmdline()))


def kill_with_descendants(process):
    for one in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            one.kill()


def processes_of(project):
    """All that were started in its folder, whoever their parent is by now."""
    found = psutil.process_iter(["cwd", "cmdline"])
    return [one for one in found if one.info["cwd"] == str(project.path) and not is_gone(one.pid)]


def test_a_paired_run_exports_the_revision_on_each_host(project):
    project.write("bench_it.yaml", "{collective: all_reduce}")
    project.commit()
    options = ["--recbench-cpus=4", "--recbench-gate=counters", "--recbench-against=HEAD"]
    run = project.run(*MONARCH, *options)
    assert list(run.verdicts().values()) == ["unchanged"]
    assert "the hosts are Monarch's processes on this machine" in run.text


def test_its_baselines_gate_a_run_under_torchrun(project, monkeypatch):
    monkeypatch.setenv("RECBENCH_SECRET", "")  # so that it is unset afterwards
    project.write("bench_it.yaml", "{sharding: table_row_wise, tables: 3, scale: 0.05}")
    options = ["--recbench-cpus=4", "--recbench-gate=counters"]
    assert project.run(*MONARCH, *options, "--recbench-update").status == 0
    with contextlib.closing(Hosts(project)) as hosts:
        hosts.agent()
        hosts.agent()
        run = project.run(*hosts.options, *options, "--recbench-strict")
    assert (run.status, list(run.verdicts().values())) == (0, ["unchanged"])


@pytest.fixture(scope="module")
def losses(new_project, temp):
    """First a host's worker is killed, and then all of a host's processes."""
    project = new_project()
    write(project, WAITING)
    project.environment["TMPDIR"] = str(temp)
    with started(project, "--debug=debug.log") as controller:
        rank = rank_1(project, "first")
        worker, host = above(rank, "-m pytest_recbench worker"), above(rank, "run_worker_loop")
        secret, running = worker.environ()["RECBENCH_SECRET"], processes_of(project)
        commands = [one.info["cmdline"] for one in running]
        ports = [c.laddr.ip for one in running for c in one.net_connections() if not c.raddr]
        # Through /proc, since some of their files have no name.
        opened = [file for one in running for file in Path(f"/proc/{one.pid}/fd").iterdir()]
        written = b"".join(file.read_bytes() for file in opened if file.is_file())
        files = [file.resolve() for file in opened]
        worker.kill()
        same_job = above(rank_1(project, "second"), "run_worker_loop") == host
        kill_with_descendants(host)
        controller.wait(TIMEOUT)
    left = [*temp.rglob("*"), *project.path.rglob("*"), *files]
    written += b"".join(file.read_bytes() for file in left if file.is_file())
    run = project.outcome(controller)
    return SimpleNamespace(**locals())


def test_a_lost_host_fails_the_running_test_and_is_started_again(losses):
    lost = ("failure", "was lost")
    losses.run.assert_endings({"test_first": lost, "test_second": lost})
    assert losses.run.outcomes["test_last"] == "passed"


def test_a_lost_worker_does_not_cost_the_job(losses):
    assert losses.same_job


def test_the_secret_is_in_no_command_or_file(losses):
    assert len(losses.secret) == 64
    assert losses.secret.encode() not in losses.written + json.dumps(losses.commands).encode()


def test_local_hosts_listen_on_loopback_alone(losses):
    assert set(losses.ports) == {"127.0.0.1"}


def test_nothing_outlives_a_normal_end(losses):
    wait_for(lambda: not processes_of(losses.project))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_signal(project, monkeypatch, temp, ending):
    write(project, WAITING)
    monkeypatch.setenv("TMPDIR", str(temp))
    with started(project) as controller:
        rank_1(project, "first")
        everything = psutil.Process(controller.pid).children(recursive=True)
        controller.send_signal(ending)
        controller.wait(TIMEOUT)
    wait_for(lambda: all(is_gone(one.pid) for one in everything))
    assert not list(temp.glob("recbench-*"))


def test_a_kept_job_serves_the_next_run(project):
    write(project, "def test_a(): healthy()")
    options = [*MONARCH, "--recbench-cpus=2", "--recbench-keep-job"]

    def hosts():
        return {p.pid for p in processes_of(project) if "run_worker_loop" in str(p.info["cmdline"])}

    try:
        assert project.run(*options).status == 0
        kept = hosts()
        assert project.run(*options).status == 0
        assert (len(kept), hosts()) == (2, kept)
    finally:
        project.execute(sys.executable, "-m", "monarch.tools.cli", "kill", "recbench")
    wait_for(lambda: not hosts())


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("'slurm'", "returned str"),
        ("1 / 0", "ZeroDivisionError"),
        ("ProcessJob({'hosts': 1})", "the job has 1 in 'hosts', and --recbench-hosts is 2"),
        ("ProcessJob({'trainers': 2})", "'hosts' is not a valid host mesh name"),
    ],
)
def test_a_job_that_does_not_suit_fails_every_test_with_the_reason(project, job, message):
    hook = "def pytest_recbench_monarch_job():\n    from monarch.job import ProcessJob\n"
    project.write("deep/conftest.py", f"{hook}    return {job}")
    project.write(
        "deep/test_it.py", "def test_a(process_group): ...\ndef test_b(process_group): ..."
    )
    run = project.run(*MONARCH, "--recbench-cpus=2")
    run.assert_endings(dict.fromkeys(["test_a", "test_b"], ("error", message)))
    wait_for(lambda: {one.pid for one in processes_of(project)} <= {os.getpid()})


def test_without_monarch_the_error_gives_the_command(project):
    project.write("conftest.py", "import sys; sys.modules['monarch'] = None")
    project.write("test_it.py", "def test_a(process_group): ...")
    assert "pip install torchmonarch" in project.run(*MONARCH, "--recbench-cpus=2").text


def test_local_hosts_share_out_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    environments = monarch._environments(Devices("cuda", 4, hosts=2), local=True)
    assert [one["CUDA_VISIBLE_DEVICES"] for one in environments] == ["7,5", "3,1"]


SLURM = """
import sys

def pytest_recbench_monarch_job(hosts):
    from monarch.job import SlurmJob
    return SlurmJob({"hosts": hosts}, sys.executable, time_limit="5")
"""
ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--uts", "sh", "-ec"]
# Monarch needs a name that does not stand for loopback. This address exists only in the namespace.
NAMING = """
ip link set lo up
ip address add 192.0.2.1 dev lo
hostname 192.0.2.1
exec "$@"
"""


@pytest.fixture
def on_slurm(project, monkeypatch):
    """In a network of its own, since a Slurm job listens on the address of the machine's name."""
    if subprocess.run([*ISOLATED, NAMING, "-", "true"], timeout=60).returncode:
        pytest.skip("cannot make network namespaces here")
    for name in ("sbatch", "srun", "squeue", "scancel"):
        script = f'#!/bin/sh\nexec {sys.executable} {SLURM_STAND_IN} {name} "$@"'
        project.write(f"bin/{name}", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project.path}/bin", prepend=os.pathsep)
    project.write("conftest.py", SLURM)
    write(project, "def test_a(): healthy()")
    command = [*ISOLATED, NAMING, "-", sys.executable, "-m", "pytest", "--recbench-cpus=2"]
    return lambda *more: project.execute(*command, "--recbench-hosts=1", MONARCH[1], *more)


def test_a_slurm_job_is_submitted_used_and_cancelled(project, on_slurm):
    assert on_slurm()[0] == 0
    assert "#SBATCH --nodes=1" in project.read("submitted.sh")
    assert "RECBENCH_SECRET" not in project.read("submitted.sh")
    assert project.read("state") == "CANCELLED"


def test_a_job_that_could_not_be_cancelled_is_reported(project, on_slurm):
    project.write("cluster_is_full", "")
    project.write("bin/scancel", "#!/bin/sh\nexit 1")
    assert "may not have been released" in on_slurm("--recbench-join-timeout=1")[1]


def test_a_job_that_stays_queued_is_given_up_and_cancelled(project, on_slurm):
    project.write("cluster_is_full", "")
    assert "only 0 of 1 host joined within 1 s" in on_slurm("--recbench-join-timeout=1")[1]
    assert project.read("state") == "CANCELLED"
