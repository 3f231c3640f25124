"""Files that grow with the run are rewritten in time that is linear in its length."""

import pytest
from support.records import entry, result

from pytest_recbench.controller import summary
from pytest_recbench.gate.updates import accept
from pytest_recbench.records import store


@pytest.mark.parametrize("tests", [1000, 10_000])
def test_writing_takes_a_bounded_share_of_a_run(monkeypatch, tests):
    now, pace = 0.0, summary.Pacing()
    monkeypatch.setattr(summary, "time", type("Clock", (), {"monotonic": lambda: now}))
    for done in range(tests):
        now += 1
        if pace.is_due:
            with pace.writing():
                now += done / 100
    assert now < 1.1 * tests


def test_accepting_many_results_writes_their_file_once(monkeypatch, tmp_path):
    written = []
    monkeypatch.setattr(store, "write_file", lambda path, *_, **__: written.append(path.name))
    results = [result(entry(ops=n), test_id=f"t.py::test[{n}]") for n in range(50)]
    accept(store.BaselineStore(tmp_path), results)
    assert written == ["cpu-x2.json"]
