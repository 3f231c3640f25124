import contextlib
import gzip
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.workloads.torchrec.batches import Sample, read_samples
from pytest_recbench.workloads.torchrec.data import scattered, zipf_ranks

HEADER = ["label", *(f"I{n}" for n in range(13)), *(f"C{n}" for n in range(26))]
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def line(number, delimiter="\t"):
    return delimiter.join([str(number % 2), str(number), *[""] * 12, f"{number:08x}", *[""] * 25])


@reusing_the_folder
@given(
    rows=st.lists(
        st.tuples(
            st.integers(0, 1),
            st.lists(st.none() | st.integers(-3, 10**9), min_size=13, max_size=13),
            st.lists(st.none() | st.integers(0, 2**32 - 1), min_size=26, max_size=26),
        ),
        min_size=1,
        max_size=3,
    ),
    delimiter=st.sampled_from("\t,"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    header=st.booleans(),
    zipped=st.booleans(),
)
def test_a_click_log_reads_alike_however_it_was_saved(
    tmp_path, rows, delimiter, ending, encoding, header, zipped
):
    def cells(values, form):
        return ["" if value is None else format(value, form) for value in values]

    table = [[str(label), *cells(dense, "d"), *cells(ids, "08x")] for label, dense, ids in rows]
    raw = ending.join(map(delimiter.join, [HEADER] * header + table)).encode(encoding)
    (tmp_path / "day").write_bytes(gzip.compress(raw) if zipped else raw)
    (tmp_path / "plain").write_text("\n".join(map("\t".join, table)))
    samples, digest = read_samples(tmp_path / "day", range(len(rows)), len(rows))
    assert samples == [
        Sample(label, [math.log1p(max(0, count or 0)) for count in dense], ids)
        for label, dense, ids in rows
    ]
    assert digest == read_samples(tmp_path / "plain", range(0), len(rows))[1]


@reusing_the_folder
@given(st.binary(max_size=60), st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe", b"\t" * 39]))
def test_any_bytes_are_samples_or_a_clear_error(tmp_path, content, start):
    (tmp_path / "day").write_bytes(start + content)
    with contextlib.suppress(RecbenchError):
        assert len(read_samples(tmp_path / "day", range(1), 1)[0]) == 1


def test_a_file_is_read_only_as_far_as_needed(tmp_path):
    path = tmp_path / "day.gz"
    path.write_bytes(gzip.compress("\n".join(map(line, range(50_000))).encode())[:-1000])
    assert [sample.categories[0] for sample in read_samples(path, range(2, 4), 4)[0]] == [2, 3]
    with pytest.raises(RecbenchError, match="cannot read"):
        read_samples(path, range(0), 50_000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (line(0), "has 1 samples, and the ranks' batches need 2"),
        (line(0) + "\n1\t2", "line 2: expected 40 cells"),
        (line(0) + "\n7" + line(0)[1:], "line 2: the label must be 0 or 1, not '7'"),
        (line(0) + "\n" + line(1).replace("\t1\t", "\tx\t"), "line 2: expected a number, not 'x'"),
    ],
)
def test_a_bad_click_log_is_refused_with_the_line(tmp_path, text, message):
    (tmp_path / "day").write_text(text)
    with pytest.raises(RecbenchError, match=message):
        read_samples(tmp_path / "day", range(2), 2)


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    project.write("suite/day.csv", "\n".join(line(number, ",") for number in range(16)))
    project.write(
        "suite/test_it.py",
        """
        import pytest
        @pytest.mark.recbench(data="day.csv", batch_size=2, tables=2, rows=1000)
        def test_a(recbench, batches, train_step):
            first = 8 * recbench.rank + 6
            assert batches[3].sparse_features.values().tolist() == [first, first + 1]
            assert batches[3].sparse_features.lengths().tolist() == [1, 1, 0, 0]
            assert batches[3].labels.tolist() == [0, 1]
            recbench(train_step)
        """,
    )
    return project.run("--recbench-gate=counters", "--recbench-update")


def test_ranks_train_on_their_own_lines(recorded):
    assert recorded.status == 0


def test_other_lines_are_named_as_a_difference(project, recorded):
    project.continue_from(recorded)
    path = project.path / "suite/day.csv"
    path.write_text(path.read_text().replace("0,0,", "1,0,", 1))
    assert "compared across data" in project.run("--recbench-gate=counters").text


@pytest.mark.parametrize(("rows", "exponent"), [(1, 1.0), (50, 0.5), (10**6, 1.05)])
def test_zipf_ids_follow_the_law(rows, exponent):
    ranks = zipf_ranks(rows, exponent, np.linspace(0, 1, 200_001))
    law = np.cumsum(np.arange(1, rows + 1.0) ** -exponent)
    assert ranks.min() == 0 <= ranks.max() < rows
    for rank in {0, rows // 100, rows // 2}:
        assert (ranks <= rank).mean() == pytest.approx(law[rank] / law[-1], abs=1e-4)


@pytest.mark.parametrize("rows", [10**6, 2**31 - 1, 2**31, 10**10, 10**15])
def test_the_hottest_ids_are_spread_over_all_shards(rows):
    hottest = scattered(np.arange(64), rows)
    assert set(hottest * 8 // rows) == set(range(8))
    assert scattered(np.array([rows - 1]), rows) == rows - hottest[1]


def saved_as(columns, delimiter, *, header=True, end=""):
    rows = [dict(zip(HEADER, line(n).split("\t"), strict=True), id=str(n)) for n in range(3)]
    table = [columns] * header + [[row[name] for name in columns] for row in rows]
    return "".join(delimiter.join(cells) + end + "\n" for cells in table)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(saved_as(HEADER, ";"), id="semicolons"),
        pytest.param(saved_as(HEADER, ",", end=","), id="trailing"),
        pytest.param(saved_as(HEADER, "\t", header=False, end="\t"), id="trailing-without-header"),
        pytest.param(saved_as(sorted(HEADER), ","), id="reordered"),
        pytest.param(saved_as(["id", *HEADER], ","), id="added"),
        pytest.param(saved_as(["id", *HEADER], ",").removeprefix("id"), id="index-of-pandas"),
    ],
)
def test_a_spreadsheets_click_log_reads_as_the_clean_file(tmp_path, text):
    (tmp_path / "saved").write_text(text)
    (tmp_path / "clean").write_text("\n".join(map(line, range(3))))
    saved, clean = (read_samples(tmp_path / name, range(3), 3) for name in ("saved", "clean"))
    assert saved == clean


def test_further_columns_need_a_header_that_says_which_are_criteos(tmp_path):
    (tmp_path / "day").write_text(saved_as(["id", *HEADER], ",").replace("C", "field"))
    with pytest.raises(RecbenchError, match="Name those label, I1 to I13 and C1 to C26"):
        read_samples(tmp_path / "day", range(1), 1)
