import pytest
from support.project import wait_for
from support.ranks import is_gone

ENDINGS = {
    "test_raises": "rank 1: ZeroDivisionError",
    "test_dies": "rank 1 exited with",
    "test_exits_with_a_status": "rank 1: the loop called sys.exit(3)",
    "test_exits_quietly": "rank 1: the loop ended after about 7 steps",
    "test_hangs": "no progress for ",
    "test_too_short": "plain.py ended after about 10 steps, which is too few. Let it go on",
    "test_spawning": "spawning.py starts its own ranks. Run it with `command`",
    "test_shell_wrapper": "train.sh is no Python script. Run it with `command`",
    "test_late_variable": "env: OMP_NUM_THREADS needs new processes",
    "test_no_boundary": 'step_on="train_step"',
    "test_misspelt_step_on": "step_on='trian_step' had ended no step",
    "test_step_on_in_c": "step_on takes a function or method written in Python",
    "test_late_tick": 'add step_on="pytest_recbench.tick"',
    "test_throwaway_optimizer": "has not come again in 200 steps of another SGD",
    "test_failing_clean_up": "its clean-up then raised KeyError('loss')",
    "test_arguments_in_the_setting": "Put its arguments in `args`",
    "test_other_backend": "asks for nccl, and these are cpu ranks",
    "test_bad_arguments": "plain.py called sys.exit(2)",
    "test_no_such_script": "give each argument on its own",
    "test_no_such_module": "there is no module nowhere",
    "test_spent_iterator": "ran out after 2 steps, and cannot be started again",
    "test_left_early": "must not be left early",
    "test_twice": "can be called once per test",
}


@pytest.fixture(scope="module")
def run(with_programs):
    return with_programs("faults").run("--recbench-gate=counters")


@pytest.mark.parametrize("test", ENDINGS)
def test_a_fault_fails_its_test_and_names_the_cause(run, test):
    run.assert_ending(test, "failure", ENDINGS[test])


def test_the_steps_that_an_error_asks_for_are_enough(run):
    assert run.outcomes["test_just_long_enough"] == "passed"


def test_a_script_gets_its_folder_and_variables(run):
    assert run.outcomes["test_folder_and_variables"] == "passed"


def test_a_hang_shows_the_line_of_the_loop(run):
    assert "in loop" in run.messages["test_hangs"]


def test_no_process_is_left_behind(run):
    pids = [int(path.stem) for path in run.project.path.glob("*.pid")]
    assert len(pids) == 5 * 4
    wait_for(lambda: all(map(is_gone, pids)), timeout=10)
