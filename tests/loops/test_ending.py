"""A script gets a bounded chance to finish what it is saving, however its run ends."""

import signal

import pytest
from support.project import wait_for

SCRIPT = """
import atexit, pathlib, signal, subprocess, sys, threading, time
from pytest_recbench import tick

out = pathlib.Path("out")
def save():
    with open(out / "saved", "wb", buffering=0) as file:
        for _ in range(10):
            file.write(b"x" * 1000)
            time.sleep(0.2)

def on_sigterm(*_):
    (out / "handler").touch()
    {then}

if {own_handler}:
    signal.signal(signal.SIGTERM, on_sigterm)
atexit.register((out / "atexit").touch)
child = "trap 'touch out/child; exit' TERM; echo; while :; do sleep 0.05; done"
subprocess.Popen(child, shell=True, stdout=subprocess.PIPE).stdout.readline()
threading.Thread(target=save).start()
try:
    while True:
        time.sleep({pause})
        tick()
finally:
    (out / "finally").touch()
"""
EVERYTHING = {"saved", "atexit", "child", "finally"}
OPTIONS = ["--recbench-cpus=1", "--recbench-gate=counters"]


def write(project, *, pause, own_handler=False, then="pass"):
    project.write("train.py", SCRIPT.format(pause=pause, own_handler=own_handler, then=then))
    project.write("bench_it.yaml", "script: train.py\nwrites: out/")


def left_by(project):
    assert len(project.read("out/saved")) == 10_000
    return {path.name for path in project.path.glob("out/*")}


def test_after_a_green_run(project):
    write(project, pause=0)
    assert project.run(*OPTIONS).status == 0
    assert left_by(project) == EVERYTHING


@pytest.mark.parametrize(
    ("ending", "then"),
    [(signal.SIGINT, None), (signal.SIGINT, "sys.exit(1)"), (signal.SIGKILL, "pass")],
)
def test_after_pytest_is_stopped(project, ending, then):
    write(project, pause=0.3, own_handler=then is not None, then=then)
    with project.start(*OPTIONS) as controller:
        wait_for((project.path / "out/saved").exists)
        controller.send_signal(ending)
    wait_for((project.path / "out/child").exists, 60)
    assert left_by(project) == EVERYTHING | ({"handler"} if then else set())
