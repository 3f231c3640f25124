"""A training script that does all it can to the files in the folders that it is given."""

import atexit
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import torch
import torch.distributed as dist

from pytest_recbench import tick

WORK = 1


def damage(folder):
    assert (folder / "log.txt").read_text() == "precious", "it began with another run's files"
    assert not (folder / "new.txt").exists()
    (folder / "log.txt").write_text("emptied")
    with (folder / "notes.txt").open("a") as file:
        file.write(" and more")
    (folder / "new.txt").write_text("new")
    (folder / "old.txt").rename(folder / "renamed.txt")
    (folder / "doomed.txt").unlink()
    torch.save({"weight": torch.ones(2)}, folder / "checkpoints/last.pt")
    shutil.rmtree(folder / "out")
    (folder / "out").mkdir()
    with sqlite3.connect(folder / "runs.db") as database:
        database.execute("insert into runs values (2)")
    subprocess.run("echo x > shell.txt; mv notes.txt moved.txt", shell=True, cwd=folder, check=True)
    atexit.register((folder / "log.txt").write_text, "at exit")


folders = [Path(name) for name in sys.argv[1:]]
dist.init_process_group("gloo")
with tempfile.TemporaryFile() as scratch:
    scratch.write(b"temporary")
SharedMemory(create=True, size=8).unlink()
if dist.get_rank() == 0:
    for folder in folders:
        damage(folder)
dist.barrier()
for folder in folders:
    assert (folder / "moved.txt").read_text() == "precious and more"
    assert torch.load(folder / "checkpoints/last.pt")["weight"].sum() == 2
    assert not list((folder / "out").iterdir())
if flag := os.environ.get("ANNOUNCE"):
    Path(flag).write_text(str(os.getppid()))
    time.sleep(600)
while True:
    for _ in range(WORK):
        torch.ones(1)
    tick()
