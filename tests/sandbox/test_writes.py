"""What persists: the paths in `writes`, and caches. And what each side of a pair sees."""

import socket
import sqlite3
from contextlib import closing

import pytest
from support.hosts import Hosts

PAIRED = "--recbench-against=HEAD"
ANY_PROTECTION = pytest.mark.parametrize(
    "machine", ["as it is", "ordinary", "container"], indirect=True
)
CACHING = """
import pathlib, torch, torch.distributed as dist
from pytest_recbench import tick
cache = pathlib.Path({folder!r}, "length.txt")
if dist.get_rank() == 0 and not cache.exists():
    cache.parent.mkdir(parents=True, exist_ok=True)
    cache.write_text("{length}")
dist.barrier()
length = int(cache.read_text())
def step():
    for _ in range(length):
        torch.ones(1)
while __name__ == "__main__":
    step()
    tick()
"""
FOR_EVER = "\nimport pytest_recbench\nwhile True: pytest_recbench.tick()\n"


def with_slower_cache(project, settings="", folder="cache"):
    project.write(".gitignore", "cache/\ndata/\n")
    project.write("data/set.txt", "")
    project.write("bench_it.yaml", f"script: train.py\n{settings}")
    project.write("train.py", CACHING.format(folder=folder, length=1))
    project.commit()
    project.write("train.py", CACHING.format(folder=folder, length=3))


def test_the_old_code_does_not_read_the_new_codes_cache(machine):
    with_slower_cache(machine.project)
    assert machine.count(PAIRED).verdicts() == {"script": "regressed"}
    assert not (machine.project.path / "cache").exists()


@ANY_PROTECTION
def test_the_reference_has_its_own_of_what_persists(machine):
    with_slower_cache(machine.project, "writes: [data/cache/]", "data/cache")
    machine.project.write("data/cache/length.txt", "3")
    assert machine.count(PAIRED).verdicts() == {"script": "regressed"}
    assert machine.project.read("data/cache/length.txt") == "3"


@pytest.mark.parametrize("machine", ["as it is", "container"], indirect=True)
def test_also_outside_the_project_or_it_says_that_it_cannot(machine):
    folder = str(machine.other / "cache")
    with_slower_cache(machine.project, f"writes: {folder}/", folder)
    run = machine.count(PAIRED)
    assert (machine.other / "cache/length.txt").read_text() == "3"
    if machine.kind == "container":
        assert "Move it into the project" in run.text
    else:
        assert run.verdicts() == {"script": "regressed"}


def test_hosts_share_what_persists_on_both_sides(machine):
    with_slower_cache(machine.project, "writes: [cache/]")
    hosts = Hosts(machine.project)
    try:
        hosts.worker(), hosts.worker()
        run = machine.count(PAIRED, *hosts.options, f"--recbench-shared-dir={machine.other}")
        for worker in hosts.processes:
            worker.wait(120)
    finally:
        hosts.close()
    assert run.verdicts() == {"script": "regressed"}
    assert not list(machine.other.iterdir())


@pytest.mark.parametrize("rewritten", [False, True])
def test_the_old_code_does_not_read_the_cache_of_an_ordinary_test_either(machine, rewritten):
    with_slower_cache(machine.project)
    if rewritten:
        machine.project.write("cache/length.txt", "1")
        source = machine.project.read("train.py").replace("not cache.exists()", "True")
        machine.project.write("train.py", source)
    machine.project.write("test_it.py", "def test_it(recbench): recbench(__import__('train').step)")
    run = machine.count(PAIRED, "test_it.py", "--recbench-tests=current")
    assert run.verdicts() == {"test_it": "regressed"}
    assert machine.project.read("cache/length.txt") == "3"


REVISION = """
import contextlib, os, pathlib, shutil, pytest
@pytest.mark.recbench(world_size=1)
def test_it(recbench):
    shutil.rmtree("out")
    pathlib.Path("checkpoints/new.pt").write_text("new")
    pathlib.Path({other!r}, "kept.txt").write_text("kept")
    for name in "checkpoints/last.pt", "linked/last.pt", "{project}/notes.txt", "{project}/new":
        with contextlib.suppress(PermissionError):
            pathlib.Path(name).write_text("overwritten")
    recbench(int)
"""


@ANY_PROTECTION
def test_a_revision_never_writes_into_the_working_tree(machine):
    project = machine.project
    machine.fill()
    (project.path / "linked").symlink_to(machine.other / "checkpoints")
    for number in range(2500):
        project.write(f"out/{number}", "")
    project.write("test_it.py", REVISION.format(project=project.path, other=str(machine.home)))
    project.commit()
    harmless = "import pytest\n@pytest.mark.recbench(world_size=1)\ndef test_it(recbench):"
    project.write("test_it.py", f"{harmless} recbench(int)")
    before = machine.files()
    assert machine.count(PAIRED).verdicts() == {"test_it": "unchanged"}
    assert machine.files() == before | {machine.home / "kept.txt": b"kept"}


RESUMING = """
import pathlib, pytest_recbench
last = pathlib.Path("last.txt")
for step in range(int(last.read_text()) if last.exists() else 0, 100):
    last.write_text(str(step))
    pytest_recbench.tick()
"""


def test_a_script_that_resumes_starts_from_the_same_files_every_time(machine):
    machine.project.write("train.py", RESUMING)
    machine.project.write("bench_it.yaml", "script: train.py\nworld_size: 1")
    assert machine.count("--recbench-update").status == 0


PERSISTING = """
import os, pathlib
pathlib.Path("new.tmp").write_text("replaced")
os.utime("new.tmp", (0, 0))
os.replace("new.tmp", "log.txt")
pathlib.Path("fresh.bin").write_text("fresh")
pathlib.Path("notes.txt").write_text("discarded")
"""


@pytest.mark.parametrize("machine", ["as it is", "ordinary"], indirect=True)
def test_single_files_persist_and_no_empty_folder_is_left(machine):
    project = machine.project
    machine.fill()
    project.write("train.py", PERSISTING + FOR_EVER)
    writes = "writes: [log.txt, fresh.bin, unused/]"
    project.write("bench_it.yaml", f"script: train.py\nworld_size: 1\n{writes}")
    before = machine.files()
    assert machine.count().status == 0
    changed = {project.path / "log.txt": b"replaced", project.path / "fresh.bin": b"fresh"}
    assert machine.files() == before | changed


def test_a_database_that_is_left_open_keeps_what_was_committed(machine):
    project = machine.project
    project.write("tracker.py", "import sqlite3\ndatabase = sqlite3.connect('runs.db')")
    commands = "pragma journal_mode=wal; create table runs (id); insert into runs values (7)"
    project.write(
        "train.py", f"import tracker; tracker.database.executescript({commands!r}){FOR_EVER}"
    )
    project.write("bench_it.yaml", "script: train.py\nworld_size: 1\nwrites: runs.db")
    assert machine.count().status == 0
    with closing(sqlite3.connect(project.path / "runs.db")) as database:
        assert database.execute("select id from runs").fetchall() == [(7,)]


def test_hiding_a_file_from_the_reference_never_removes_it(machine):
    cached = machine.project.write(machine.home / ".cache/torch/table.pt", "precious")
    machine.project.write("train.py", FOR_EVER)
    machine.project.write("bench_it.yaml", f"script: train.py\nworld_size: 1\nwrites: {cached}")
    machine.project.commit()
    assert machine.count(PAIRED).verdicts() == {"script": "unchanged"}
    assert cached.read_text() == "precious"


def test_a_folder_that_the_test_has_removed_is_named(machine):
    source = """
        import os, pytest
        @pytest.mark.recbench(writes="out/", world_size=1)
        def test_it(recbench):
            os.rmdir("out")
            recbench.script("train.py")
        """
    machine.project.write("test_it.py", source)
    machine.project.write("train.py", FOR_EVER)
    machine.count().assert_ending("test_it", "failure", "out was removed before the script began")


DOWNLOADING = """
import pathlib, socket, torch
(pathlib.Path(torch.hub.get_dir()) / "checkpoints").mkdir(parents=True)
with socket.socket(socket.AF_UNIX) as client:
    client.connect("../home/server")
    client.sendall(b"hello")
"""


@ANY_PROTECTION
def test_download_caches_and_local_servers_keep_working(machine):
    machine.project.write("train.py", DOWNLOADING + FOR_EVER)
    machine.project.write("bench_it.yaml", "script: train.py\nworld_size: 1")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(machine.home / "server"))
        server.listen()
        assert machine.count().status == 0
        assert server.accept()[0].recv(5) == b"hello"
    left = {str(path.relative_to(machine.home)) for path in machine.home.glob("*/*")}
    assert left == {".cache/torch"}
    assert (machine.home / ".cache/torch/hub/checkpoints").is_dir()


def test_a_librarys_bytecode_is_kept_and_the_projects_is_not(machine):
    project, library = machine.project, machine.other / "site-packages"
    project.write(library / "installed.py", "")
    project.write("own.py", "")
    project.write(
        "train.py", f"import sys; sys.path += ['{library}']; import installed, own{FOR_EVER}"
    )
    project.write("bench_it.yaml", "script: train.py\nworld_size: 1")
    assert machine.count().status == 0
    assert [path.name.split(".")[0] for path in machine.top.rglob("*.pyc")] == ["installed"]


@pytest.mark.parametrize("machine", ["container"], indirect=True)
def test_a_confined_script_is_covered(machine):
    machine.project.write("train.py", FOR_EVER)
    machine.project.write("bench_it.yaml", "script: train.py\nworld_size: 1")
    run = machine.count("-p", "pytest_cov", "--cov=.")
    assert run.status == 0
    assert [line for line in run.text.splitlines() if "train.py" in line and "100%" in line]


LOOKING = """
import os, tempfile
def test_it(recbench):
    scratch = os.path.dirname(tempfile.gettempdir())
    assert not [parent for parent, names, _ in os.walk(scratch) if "proc" in names]
    recbench.script("train.py") if {script} else recbench(int)
"""


@pytest.mark.parametrize("script", [False, True])
def test_no_path_leads_from_the_temporary_folder_to_real_files(machine, script):
    """Or clearing that folder would remove them."""
    machine.project.write("train.py", FOR_EVER)
    machine.project.write("test_it.py", LOOKING.format(script=script))
    machine.project.commit()
    assert machine.count(PAIRED).verdicts() == {"test_it": "unchanged"}
