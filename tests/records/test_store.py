import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.records import PLATFORM, entry

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.store import BaselineStore, nearest

WRITER = """
import os, sys, pathlib
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.store import BaselineStore
folder, name = sys.argv[1:]
if name == "killed":
    os.fsync = lambda fd: os.kill(os.getpid(), 9)
for n in range(25):
    BaselineStore(pathlib.Path(folder)).revise(
        "counters", Platform(device="cpu", world_size=2),
        {f"{name}{n}": lambda old: Entry(method=1, metrics={})},
    )
"""


def put(store, test_id, value, kind="counters", platform=PLATFORM):
    store.revise(kind, platform, {test_id: lambda old: value})


@pytest.fixture
def store(tmp_path):
    store = BaselineStore(tmp_path)
    put(store, "a", entry(ops=1))
    return store


@given(st.dictionaries(st.text(), st.floats(1e-9, 1e18), min_size=1, max_size=4))
def test_whatever_is_stored_is_read_back(values):
    with tempfile.TemporaryDirectory() as folder:
        store = BaselineStore(Path(folder))
        entries = {
            id_: entry(step_time=value, settings={id_: id_}) for id_, value in values.items()
        }
        for test_id, value in entries.items():
            put(store, test_id, value, "timings")
        (file,) = store.load().values()
        assert file.benchmarks == entries


@given(st.data())
def test_a_file_cut_anywhere_is_refused(data):
    with tempfile.TemporaryDirectory() as folder:
        store = BaselineStore(Path(folder))
        put(store, "a", entry(ops=1))
        path = store.path("counters", PLATFORM)
        whole = path.read_bytes().strip()
        path.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
        with pytest.raises(RecbenchError, match="cut short"):
            store.load()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:50], "cut short"),
        (lambda text: f"<<<<<<< ours\n{text}=======\n{text}>>>>>>> theirs\n", "merge-conflict"),
        (lambda text: text.replace('"format": 3', '"format": 99'), "format 99.*Upgrade"),
        (lambda text: text.replace('"format": 3,', ""), "no format version"),
        (
            lambda text: text.replace('"value": 1', '"value": NaN'),
            "damaged at benchmarks.a.metrics",
        ),
        (lambda text: text.replace('"method": 1', '"method": 1, "method": 1'), "twice"),
    ],
)
def test_a_damaged_file_is_named_and_never_overwritten(store, damage, cause):
    path = store.path("counters", PLATFORM)
    path.write_text(damaged := damage(path.read_text()))
    for action in (store.load, lambda: put(store, "b", entry(ops=2)), lambda: store.remove(max)):
        with pytest.raises(RecbenchError, match=f"{path}.*{cause}"):
            action()
    assert path.read_text() == damaged


def test_a_file_saved_on_windows_opens(store):
    path, before = store.path("counters", PLATFORM), store.load()
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert store.load() == before


@pytest.mark.parametrize(
    ("known", "unknown"), [('"method": 1', '"method": 1, "mine": [7]'), ('"ops"', '"mine"')]
)
def test_what_is_not_known_is_refused_and_never_dropped(store, known, unknown):
    path = store.path("counters", PLATFORM)
    path.write_text(edited := path.read_text().replace(known, unknown))
    with pytest.raises(RecbenchError, match=r"damaged at .*mine"):
        put(store, "b", entry(ops=2))
    assert path.read_text() == edited


def test_a_changed_figure_is_one_changed_line(store):
    path = store.path("counters", PLATFORM)
    before = path.read_text().splitlines()
    put(store, "a", entry(ops=2))
    changed = set(path.read_text().splitlines()) - set(before)
    assert [line.strip() for line in changed] == ['"ops": {"value": 2, "unit": "calls"}']


def test_updates_at_once_lose_nothing_and_a_killed_one_breaks_nothing(store):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, store.folder, name])
        for name in ("x", "killed", "y")
    ]
    assert [writer.wait(300) for writer in writers] == [0, -9, 0]
    (file,) = store.load().values()
    assert set(file.benchmarks) == {"a", *(f"{name}{n}" for name in "xy" for n in range(25))}


def test_the_wait_for_the_lock_is_bounded(store, monkeypatch):
    monkeypatch.setattr("pytest_recbench.records.store.LOCK_TIMEOUT", 0.05)
    with filelock.FileLock(store.folder / ".lock"), pytest.raises(RecbenchError, match="has held"):
        put(store, "b", entry(ops=1))


def test_counters_are_shared_between_cpu_models_and_timings_are_not(store):
    other = PLATFORM.model_copy(update={"cpu": "Other 2", "cores": 64})
    assert store.path("counters", other) == store.path("counters", PLATFORM)
    assert store.path("timings", other) != store.path("timings", PLATFORM)


def test_this_platform_is_preferred_and_otherwise_the_closest(store):
    twin, wide = (PLATFORM.model_copy(update=u) for u in ({"cores": 4}, {"world_size": 8}))
    for platform in (wide, twin):
        put(store, "a", entry(step_time=1), "timings", platform)
    assert nearest(store.load().values(), "timings", PLATFORM, "a").platform == twin
    put(store, "a", entry(step_time=1), "timings")
    assert nearest(store.load().values(), "timings", PLATFORM, "a").platform == PLATFORM
    assert nearest(store.load().values(), "timings", PLATFORM, "b") is None


def test_two_files_of_one_platform_are_both_named(store):
    path = store.path("counters", PLATFORM)
    path.with_stem("cpu-x2-old").write_bytes(path.read_bytes())
    with pytest.raises(RecbenchError, match=r"cpu-x2-old\.json and .*cpu-x2\.json both hold"):
        store.load()


def test_an_update_writes_the_file_that_checks_read_even_if_it_was_renamed(store):
    path = store.path("counters", PLATFORM)
    renamed = path.rename(path.with_stem("laptop"))
    put(store, "b", entry(ops=1))
    assert {p: list(file.benchmarks) for p, file in store.load().items()} == {renamed: ["a", "b"]}
