"""A script is gated, and leaves the disk as it was."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.hosts import Hosts
from support.project import wait_for
from support.ranks import is_gone

VANDAL = Path(__file__).parent / "cases/vandal.py"
ANY_USER = pytest.mark.parametrize("machine", ["as it is", "ordinary"], indirect=True)
ANY_PROTECTION = pytest.mark.parametrize(
    "machine", ["as it is", "ordinary", "container"], indirect=True
)


@pytest.fixture
def vandal(machine):
    """The script, with a last commit that makes it slower. Checks the files afterwards."""
    project = machine.project
    machine.fill()
    project.copy(VANDAL, "train.py")
    project.write("bench_train.yaml", f"script: train.py\nargs: [., {machine.other}]\nbudget: 1")
    project.commit()
    project.write("train.py", project.read("train.py").replace("WORK = 1", "WORK = 2"))
    project.commit()
    before = machine.files()
    yield machine
    assert machine.files() == before


def assert_stopped(text, machine):
    assert f"The write to {machine.project.path}/log.txt was stopped" in text
    assert f"writes: [{machine.project.path}/log.txt]" in text


@ANY_PROTECTION
def test_an_update_and_a_check(vandal):
    update = vandal.count("--recbench-update")
    if vandal.kind == "container":
        assert_stopped(update.messages["script"], vandal)
    else:
        assert update.status == 0
        assert vandal.count("--recbench-strict").verdicts() == {"script": "unchanged"}


def test_a_timed_run(vandal):
    assert vandal.run().value("script", "step_time") > 0


@ANY_PROTECTION
def test_a_paired_run(vandal):
    run = vandal.count("--recbench-against=HEAD~1")
    if vandal.kind == "container":
        assert_stopped(run.messages["script"], vandal)
    else:
        run.assert_ending("script", "failure", "ones 1 → 2 calls")


@ANY_PROTECTION
def test_a_bisection(vandal):
    bisect = ["-m", "pytest_recbench", "bisect", "HEAD~1", "HEAD", "--metric=ops"]
    status, output = vandal.project.execute(*vandal.command(*bisect, "--recbench-cpus=2"))
    if vandal.kind == "container":
        assert "log.txt was stopped" in output
    else:
        assert (status, "The first bad commit" in output) == (0, True)


@ANY_USER
@pytest.mark.parametrize("victim", ["pytest", "launcher"])
def test_a_killed_run(vandal, victim):
    flag, temporary = Path(f"/dev/shm/recbench-test-{os.getpid()}"), vandal.home / "tmp"
    temporary.mkdir()
    environment = vandal.project.environment | {"ANNOUNCE": str(flag), "TMPDIR": str(temporary)}
    command = vandal.command("-m", "pytest", "--recbench-cpus=2")
    with subprocess.Popen(command, cwd=vandal.project.path, env=environment) as controller:
        try:
            wait_for(lambda: controller.poll() is not None or (flag.exists() and flag.read_text()))
            launcher = int(flag.read_text())
            os.kill(controller.pid if victim == "pytest" else launcher, signal.SIGKILL)
            wait_for(lambda: is_gone(launcher) and controller.poll() is not None, 120)
        finally:
            controller.kill()
            flag.unlink(missing_ok=True)
    temporary.rmdir()
    if victim == "launcher":  # It would have removed the caches' folders, which stayed empty.
        for folder in sorted(vandal.home.rglob("*"), reverse=True):
            folder.rmdir()


def test_several_hosts(vandal):
    """Each host has its own view, so each does its own damage."""
    source = vandal.project.read("train.py")
    vandal.project.write("train.py", source.replace("dist.get_rank() == 0", "True"))
    hosts = Hosts(vandal.project)
    try:
        hosts.worker(), hosts.worker()
        assert vandal.count(*hosts.options).verdicts() == {"script": "new"}
    finally:
        for worker in hosts.processes:
            worker.wait(120)
        hosts.close()
        vandal.project.write("train.py", source)


PYTHON_TEST = """
import os, pathlib, signal, threading, time
import pytest

@pytest.fixture
def moved_aside():
    os.rename("notes.txt", "aside.txt")
    yield
    os.rename("aside.txt", "notes.txt")

@pytest.mark.recbench(world_size=1)
def test_it(recbench, tmp_path, moved_aside):
    pathlib.Path("before.txt").write_text("prepared")
    unforeseen = recbench.script
    unforeseen("train.py", tmp_path)
    assert (tmp_path / "for_the_test").exists() and not os.path.exists("new.txt")
    os.kill(os.getpid(), signal.SIGTERM)
    print('done')
    time.sleep(0.2)
    pathlib.Path("after.txt").write_text("kept")

@pytest.mark.recbench(world_size=1)
def test_ordinary(recbench):
    pathlib.Path("ordinary.txt").write_text("kept")
    recbench(int)
"""
LINGERING = """
import atexit, pathlib, signal, sys, threading, time
from pytest_recbench import tick
assert pathlib.Path("before.txt").read_text() == "prepared"
pathlib.Path(sys.argv[1], "for_the_test").touch()
save = lambda *_: pathlib.Path("new.txt").write_text("saved")
def save_for_ever():
    while True:
        save()
        time.sleep(0.01)
threading.Thread(target=save_for_ever).start()
atexit.register(save)
signal.signal(signal.SIGTERM, save)
sys.stdout = type('Tee', (), {'write': save, 'flush': save})()
while True:
    tick()
"""


@ANY_USER
def test_a_test_keeps_its_own_writes_around_a_script(machine):
    project = machine.project
    machine.fill()
    project.write("test_it.py", PYTHON_TEST)
    project.write("train.py", LINGERING)
    before = machine.files()
    assert machine.count().outcomes == {"test_it": "passed", "test_ordinary": "passed"}
    new = {path.name for path, _ in machine.files().items() - before.items()}
    assert new == {"before.txt", "after.txt", "ordinary.txt"}


@pytest.mark.parametrize("machine", ["container"], indirect=True)
def test_a_write_that_cannot_be_redirected_is_named_whoever_makes_it(machine):
    project = machine.project
    machine.fill()
    ways = {
        "checkpoints/last.pt": "torch.save(1, 'checkpoints/last.pt')",
        "runs.db": "sqlite3.connect('runs.db').executescript('insert into runs values (2)')",
        "doomed.txt": "os.remove('doomed.txt')",
        "notes.txt": "subprocess.run('echo x > notes.txt', shell=True, check=True)",
    }
    for number, code in enumerate(ways.values()):
        project.write(f"train{number}.py", f"import os, sqlite3, subprocess, torch\n{code}")
    project.write("bench_it.yaml", "script: [train0.py, train1.py, train2.py, train3.py]")
    before = machine.files()
    run = machine.count()
    for number, name in enumerate(ways):
        message = run.messages[f"script[train{number}]"]
        assert "`writes" in message
        assert (name if number == 3 else f"The write to {project.path / name} was") in message
    assert machine.files() == before


@pytest.mark.parametrize("machine", ["unprotected"], indirect=True)
def test_without_protection_a_script_is_refused_until_it_may_write(machine):
    project = machine.project
    project.write("train.py", "import pytest_recbench as p\nopen('log', 'w')\nwhile 1: p.tick()")
    project.write("bench_it.yaml", "script: train.py\nwrites: [cache/]")
    machine.count().assert_ending("script", "error", "Set `writes: [/]`")
    assert not (project.path / "log").exists()
    assert machine.count("--recbench-set=writes=/").status == 0
    assert (project.path / "log").exists()


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        ("as it is", "protected by overlays"),
        ("ordinary", "protected by overlays"),
        ("container", "protected by Landlock"),
        ("unprotected", "not protected"),
    ],
    indirect=["machine"],
)
def test_the_doctor_says_which_protection_there_is(machine, said):
    # Only its first lines matter here, and loading TorchRec takes seconds.
    source = "from pytest_recbench.cli import doctor; doctor._examine = exit; doctor.run(fix=False)"
    source = source.replace("exit", "lambda *_: exit()")
    assert f"files: {said}" in machine.project.execute(*machine.command("-c", source))[1]


CHURNING = """
import os, sys, time
for _ in range(10**6):
    for change in (os.mkdir, os.rmdir):
        for number in range(100):
            change(f"{sys.argv[1]}/{number}")
"""
MOUNTING = """
import pathlib, sys, tempfile
from pytest_recbench.sandbox.rules import ROOT, PathRules
from pytest_recbench.sandbox.view import View
other = pathlib.Path(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    for _ in range(10):
        view = View(pathlib.Path(folder, "view"), PathRules(private=[ROOT, pathlib.Path.cwd()]))
        view._inside(other / "new.txt").touch()
        view.close()
"""


@pytest.mark.parametrize("machine", ["ordinary"], indirect=True)
def test_folders_that_come_and_go_meanwhile_cost_no_overlay(machine):
    (busy := machine.top / "busy").mkdir()
    busy.chmod(0o777)
    with subprocess.Popen(machine.command("-c", CHURNING, busy)) as churning:
        try:
            status, _ = machine.project.execute(*machine.command("-c", MOUNTING, machine.other))
        finally:
            churning.kill()
    assert (status, list(machine.other.iterdir())) == (0, [])


@pytest.mark.parametrize("machine", ["ordinary"], indirect=True)
def test_a_user_needs_no_home(vandal):
    vandal.project.environment["HOME"] = "/nonexistent"
    assert vandal.count().verdicts() == {"script": "new"}
