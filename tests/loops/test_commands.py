"""A command runs as it was typed, and its training processes are measured."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support.project import wait_for
from support.ranks import is_gone

from pytest_recbench.cli.init import as_yaml
from pytest_recbench.errors import RecbenchError
from pytest_recbench.settings.layers import parse_assignments

COUNTERS = "--recbench-gate=counters"
WRAPPER = """
export PYTHONPATH=.
sleep 600 & touch "$PIDS/$!.pid"
torchrun --nproc-per-node 2 --master-port "$FIXED_PORT" plain.py --workers 1 --farewell kept/bye
touch kept/next-line
"""
SHAPES = {
    "wrapper": "command: bash train.sh\nwrites: [kept/]",
    "spawn": "command: python spawning.py spawn",
    "fork": "command: [python, spawning.py, fork]",
    "first": "command: python spawning.py first",
}
FAULTS = {
    "missing": ("pyhton alone.py", "status 127 before a step was seen: bash: line 1: pyhton:"),
    "no_file": ("python nowhere.py", "can't open file"),
    "no_torch": ("echo trained", "No Python process of it has imported torch"),
    "no_step": ("python -c 'import torch'", 'step_on="train_step"'),
    "raises": ("python alone.py raises", "status 1: ValueError: cannot reach $DATABASE"),
    "dies": ("python alone.py dies", "rank 0 has ended, and the command was killed by SIGKILL"),
    "piped": ("python alone.py raises 2>&1 | tee log", "exited with status 1: ValueError"),
    "two_jobs": ("python alone.py meets & python alone.py meets; wait", "It must run one job"),
    "too_short": ("python alone.py ends 5", "Let it go on for at least 20"),
}
IN_PYTHON = """
import os, pytest

def helper(recbench, *words): return recbench.command(*words, samples=8)

@pytest.mark.recbench(cwd="inner", env={"GREETING": "hello", "HOME": None})
def test_surroundings(recbench, tmp_path):
    line = f"env > {tmp_path}/env; python ../alone.py"
    assert helper(recbench, "bash", "-c", line).metrics["flops"] == 1024
    seen = dict(one.partition("=")[::2] for one in (tmp_path / "env").read_text().splitlines())
    assert seen["GREETING"] == "hello" and seen["PWD"].endswith("/inner")
    assert not seen.keys() & {"HOME", "RANK", "MASTER_PORT", "OMP_NUM_THREADS"}
    assert recbench.world_size == 2 and "GREETING" not in os.environ
"""


def with_command_environment(project):
    project.environment |= {"PIDS": str(project.path / "kept"), "DATABASE": "db-host-17:5432"}
    project.environment.pop("OMP_NUM_THREADS", None)
    return project


def names(run):
    return {
        one["id"].removeprefix("bench_").partition(".")[0]: one for one in run.report["benchmarks"]
    }


@pytest.fixture(scope="module")
def shapes(with_programs):
    """The fixed port is taken, as by a real job."""
    project = with_command_environment(with_programs())
    project.write("train.sh", WRAPPER)
    for name, text in SHAPES.items():
        project.write(f"bench_{name}.yaml", text)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        project.environment["FIXED_PORT"] = str(taken.getsockname()[1])
        (project.path / "kept").mkdir()
        for name in ("spawn", "fork", "first"):
            project.write(f"bench_{name}.yaml", f"{SHAPES[name]}\nenv: {{PIDS: null}}")
        return project.run(COUNTERS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_the_ranks_are_found_however_they_are_started(shapes, name):
    result = names(shapes)[name]
    assert (result["world_size"], result["metrics"]["collective_calls"]["value"]) == (2, 1)


@pytest.mark.slow
def test_a_variable_that_the_program_sets_comes_before_torch(shapes):
    cores = len(psutil.Process().cpu_affinity())
    assert names(shapes)["spawn"]["threads"] in (3, min(3, cores))
    assert names(shapes)["wrapper"]["threads"] == 1  # torchrun's own doing


@pytest.mark.slow
def test_ranks_unwind_and_the_rest_of_the_command_is_ended(shapes):
    kept = shapes.project.path / "kept"
    assert (kept / "bye.0").read_text() == (kept / "bye.1").read_text() == "logged: True"
    assert not (kept / "next-line").exists()
    assert [is_gone(int(path.stem)) for path in kept.glob("*.pid")] == [True]


@pytest.fixture(scope="module")
def faults(with_programs):
    project = with_command_environment(with_programs())
    del project.environment["PIDS"]
    for name, (line, _) in FAULTS.items():
        project.write(f"bench_{name}.yaml", f"command: {line}")
    project.write("bench_hangs.yaml", "command: python alone.py hangs\ntimeout: 20")
    return project.run(COUNTERS)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_with_its_cause(faults, name):
    assert FAULTS[name][1] in faults.text.partition(f"bench_{name}.yaml::command - ")[0]
    assert f"bench_{name}.yaml::command" in faults.report["failed_otherwise"]


@pytest.mark.slow
def test_a_failure_shows_the_output_and_stores_no_value(faults):
    assert "Traceback (most recent call last)" in faults.text
    assert "db-host-17" not in json.dumps(faults.report)


@pytest.mark.slow
def test_a_hang_shows_the_line_of_the_loop(faults):
    lines = faults.project.read("alone.py").splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "# the hang" in line)
    assert f'alone.py", line {number} in <module>' in faults.text


def test_it_gets_its_folder_and_variables_and_none_of_a_ranks(with_programs):
    project = with_programs()
    project.environment.pop("OMP_NUM_THREADS", None)
    project.write("test_it.py", IN_PYTHON)
    project.write("inner/checkpoint", "old")
    run = project.run(COUNTERS)
    assert run.outcomes == {"test_surroundings": "passed"}
    assert project.read("inner/checkpoint") == "old"


@pytest.fixture(scope="module")
def recorded(with_programs):
    project = with_programs()
    key = "env: {WANDB_API_KEY: 0123456789abcdef}"
    project.write("bench_train.yaml", f"command: python alone.py --name resnet-7\n{key}")
    project.commit()
    run = project.run(COUNTERS, "--recbench-update")
    project.commit()
    return run


def test_a_baseline_holds_no_text_of_the_command(recorded):
    (stored,) = recorded.project.baselines().values()
    assert "--name" in stored
    assert "resnet-7" not in stored
    assert "0123456789abcdef" not in stored


def test_the_table_calls_it_by_its_file(recorded):
    assert "\ntrain " in recorded.text


@pytest.mark.parametrize("options", [[], ["--recbench-against=HEAD"]])
def test_added_work_fails_with_its_line(recorded, with_programs, options):
    project = with_programs()
    project.continue_from(recorded)
    project.write(
        "alone.py", project.read("alone.py").replace("  # the work", "[0]; torch.ones(1).item()")
    )
    run = project.run(COUNTERS, *options)
    run.assert_ending("command", "failure", "regressed: host_reads")
    assert "alone.py:" in run.results["command"]["diagnosis"][0]


@pytest.mark.slow
def test_a_short_loop_is_timed_beside_the_old_wrapper_and_nothing_after_it_runs(with_programs):
    project = with_programs()
    lines = ["# it's a comment", "sleep 600 &", f"bash {project.path}/train.sh", "touch kept/sent"]
    project.write("bench_train.yaml", json.dumps({"command": "\n".join(lines), "writes": "kept/"}))
    project.write("train.sh", "PAUSE=0.002 python alone.py ends 100; touch kept/next")
    project.commit()
    assert project.run("--recbench-update").status == 0
    project.commit()
    project.write("train.sh", project.read("train.sh").replace("0.002", "0.02"))
    run = project.run()
    run.assert_ending("command", "failure", "regressed: step_time")
    assert run.results["command"]["metrics"]["step_time"]["interleaved"]
    assert not list(project.path.glob("kept/*"))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["pytest", "launcher", "supervisor", "shell", "rank"])
def test_killing_any_process_leaves_nothing_running(with_programs, victim):
    project = with_command_environment(with_programs())
    line = "sleep 600 & python alone.py hangs; exit $?"
    project.write("bench_it.yaml", f"command: {line}\nwrites: [kept/]")
    process = project.start(COUNTERS, stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: list(project.path.glob("kept/*.pid")), 120)
        rank = psutil.Process(int(next(project.path.glob("kept/*.pid")).stem))
        every = psutil.Process(process.pid).children(recursive=True)
        chain = dict(
            zip(["shell", "supervisor", "launcher", "pytest"], rank.parents(), strict=False)
        )
        assert chain["pytest"].pid == process.pid
        chain.get(victim, rank).send_signal(signal.SIGKILL)
        assert process.wait(120) != 0
        wait_for(lambda: all(is_gone(one.pid) for one in every), 60)
    finally:
        process.kill()


@pytest.mark.slow
def test_init_tries_a_command_and_writes_its_benchmark(with_programs):
    project = with_programs()
    init = [sys.executable, "-m", "pytest_recbench", "init", "--"]
    status, output = project.execute(*init, "python", "alone.py", "--note", "a: b")
    assert status == 0
    assert "on 1 CPU rank, and a step ends with pytest_recbench.tick()" in output
    assert (
        project.read("bench_train.yaml") == "command: 'python alone.py --note ''a: b'''\ncwd: .\n"
    )
    assert "bench_train.yaml" in project.read(".github/workflows/benchmarks.yml")


def test_init_takes_a_credential_only_from_a_variable():
    assert "$KEY" in as_yaml(['python train.py --api-key "$KEY"'])
    with pytest.raises(RecbenchError, match="credential"):
        as_yaml(["python", "train.py", "--api-key", "0123456789abcdef"])


def test_null_unsets_a_variable_on_the_command_line_too():
    assert parse_assignments(["env={RANK: null}"], "test") == {"env": {"RANK": None}}


OWN_WORLD = """
import os, sys
if "sets" in sys.argv and os.environ["RANK"] == "1":
    os.environ["OMP_NUM_THREADS"] = "2"
import torch, torch.distributed as dist, pytest_recbench
dist.init_process_group("cpu:gloo,meta:gloo" if "asks" in sys.argv else "gloo")
while True:
    dist.all_reduce(torch.ones(torch.get_num_threads() if "given" in sys.argv else 1))
    for _ in range(torch.get_num_threads() + ("meta" in dist.get_backend())):
        torch.ones(1).item()
    if "fails" in sys.argv and dist.get_rank():
        raise ValueError("no data")
    pytest_recbench.tick()
"""


@pytest.fixture(scope="module")
def own_world(new_project):
    project = new_project()
    project.environment.pop("OMP_NUM_THREADS", None)
    project.write("train.py", OWN_WORLD)
    for name in ("plain", "sets", "asks", "given", "fails"):
        env = "env: {OMP_NUM_THREADS: 2}" if name in ("given", "fails") else ""
        project.write(f"bench_{name}.yaml", f"script: train.py\nargs: [{name}]\n{env}")
    return project.run(COUNTERS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reads"), [("plain", 1), ("sets", 2), ("asks", 2), ("given", 2)])
def test_a_script_gets_its_own_variables_and_group(own_world, name, reads):
    result = names(own_world)[name]
    assert (result["world_size"], result["metrics"]["host_reads"]["value"]) == (2, reads)


@pytest.mark.slow
def test_a_script_in_new_processes_fails_with_its_error(own_world):
    assert "status 1 before a step was seen: ValueError: no data" in own_world.text


def test_the_gpu_that_a_command_trains_on_is_found(new_cuda_project):
    project = new_cuda_project()
    source = """
        import torch, pytest_recbench
        weight = torch.ones(8, 8, device="cuda")
        while True:
            weight @ weight
            pytest_recbench.tick()
    """
    project.write("train.py", source)
    project.write("bench_it.yaml", "command: python train.py\ngate: [kernel_launches]")
    run = project.run("--gpus=1", COUNTERS)
    assert run.results["command"]["device"] == "cuda"
    assert run.value("command", "kernel_launches") == 1
