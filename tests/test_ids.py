import pytest

from pytest_recbench.ids import case_of, file_of, function_of


@pytest.mark.parametrize(
    ("file", "name", "case"),
    [
        ("test_a.py", "test_a", ""),
        ("test_a.py", "TestA::test_a", "row_wise-64"),
        ("runs[1]/test_a.py", "test_a", "x"),
        ("test_a.py", "test_a", "aten::mm-[1, 2]"),
    ],
)
def test_an_id_is_taken_apart_where_it_was_put_together(file, name, case):
    test_id = f"{file}::{name}" + (f"[{case}]" if case else "")
    parts = file_of(test_id), function_of(test_id), case_of(test_id)
    assert parts == (file, f"{file}::{name}", case)
