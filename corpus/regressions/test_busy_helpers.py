"""Each rank starts two helpers that poll for work without sleeping, in sessions of their own."""

import os
import subprocess
import sys

import pytest
from switch import BAD
from tower import SIZE, Tower, replicate, stream, train

# A helper is adopted when its parent dies, and so notices that it must end too.
POLL = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"


@pytest.fixture
def helpers():
    command, started = [sys.executable, "-c", POLL, str(os.getpid())], []
    for _ in range(2 if BAD else 0):
        started.append(subprocess.Popen(command, start_new_session=True))
    yield
    for helper in started:
        helper.kill()
        helper.wait()


@pytest.mark.own_run
@pytest.mark.usefixtures("helpers")
def test_busy_helpers(recbench):
    (model, optimizer), batches = replicate(Tower()), stream(recbench.rank)
    recbench(lambda: train(model, optimizer, next(batches)), samples=SIZE, cycle=4)
