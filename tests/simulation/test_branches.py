"""A simulated step's branches on values that were not computed."""

from pathlib import Path

import pytest

GRADIENT_BYTES = 4 * (8 * 8 + 8)
REFUSED = {
    "on_a_tensor": "return bool(loss < 1e-3)",
    "on_a_number": "return mean < 1e-3",
    "on_a_list": "return not loss.reshape(1).tolist()[0]",
    "swallowed": "return bool(loss > 10)",
}


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.copy(Path(__file__).parent / "cases/branches.py", "test_it.py")
    return project.run("--gpus=4", "--recbench-simulate=h100")


def test_a_branch_that_could_go_either_way_stops_the_test_and_names_its_line(run):
    endings = {f"test_unknown[{name}]": ("failure", code) for name, code in REFUSED.items()}
    run.assert_endings(endings | {"test_first_step_of_a_loop": ("failure", ".item() != 0:")})


def test_checks_of_health_keep_the_backward_pass(run):
    healthy = [name for name in run.results if name.startswith("test_healthy")]
    assert [run.value(name, "collective_bytes") for name in healthy] == [GRADIENT_BYTES] * 10


def test_a_read_of_a_result_is_named(run):
    (note,) = run.results["test_healthy[raise]"]["notes"]
    assert note.endswith("or loss.item() <= 0:")


def test_a_gradient_scaler_finds_nothing_to_guess(run):
    assert run.results["test_scaler"]["notes"] == []
