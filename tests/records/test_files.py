"""A report's path may be something other than a plain file."""

import os
import subprocess
import sys

import pytest

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import Entry
from pytest_recbench.records.files import write_file, write_text
from pytest_recbench.records.measurement import Measurement


def test_a_link_stays_and_its_target_is_written(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_text(tmp_path / "link", "text")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "target").read_text()) == (True, "text")


def test_a_pipe_is_written_through(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(pipe, "text")
        assert (reader.read(), pipe.is_fifo()) == ("text", True)


def test_the_wait_for_a_pipes_reader_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_recbench.records.files._READER_TIMEOUT", 0.0)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RecbenchError, match="nothing reads that pipe"):
        write_text(tmp_path / "pipe", "text")


def test_a_device_is_written_through(tmp_path):
    reader, terminal = os.openpty()
    (tmp_path / "device").symlink_to(os.ttyname(terminal))
    write_text(tmp_path / "device", "text")
    assert os.read(reader, 4) == b"text"
    os.close(reader)
    os.close(terminal)


def test_output_that_was_redirected_to_a_file_is_added_to(tmp_path):
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    (tmp_path / "log").write_text("before\n")
    script = (
        "import pathlib; from pytest_recbench.records.files import write_text\n"
        "write_text(pathlib.Path('stdout'), 'report\\n'); print('after')"
    )
    with (tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=log, timeout=300)
    assert (tmp_path / "log").read_text() == "before\nreport\nafter\n"


def test_a_workload_may_mix_numbers_and_objects_in_a_list(tmp_path):
    entry = Entry(workload={"layers": [1, None, {"size": 2}]}, metrics={}, method=1)
    write_file(tmp_path / "entry.json", entry)
    assert Entry.model_validate_json((tmp_path / "entry.json").read_text()) == entry


def test_a_recorded_figure_may_share_its_name_with_a_field_of_the_measurement():
    measurement = Measurement.of({"overlap": 0.5, "counters": 2}, None, {}, None)
    assert (measurement.overlap, measurement.metrics["overlap"]) == (None, 0.5)
