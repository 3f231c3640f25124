"""With no option given, what costs is red and what does not is green."""

import json

import pytest

ONE_RANK = "--recbench-cpus=1"
SOURCE = """
import cProfile, itertools, os, random, time, pytest
if "RANK" in os.environ: import torch, torch.distributed as dist
from virtual_time import clock
AFTER = {after}
SLOWER = 0.03 if AFTER else 0.01
pytestmark = pytest.mark.recbench(budget=0.6, tolerance={{"peak_memory": "50%"}})

def edited(**settings):
    return pytest.mark.recbench(**settings) if AFTER else lambda test: test

@edited(tolerance="900%")
def test_tolerance(recbench, clock): recbench(lambda: clock.spend(SLOWER))

@edited(gate=["ops"])
def test_gate(recbench, clock): recbench(lambda: clock.spend(SLOWER))

@edited(gate=[])
def test_no_gate(recbench, clock): recbench(lambda: clock.spend(SLOWER))

@pytest.mark.recbench(limits={{"ops": 9 if AFTER else 1}})
def test_limit(recbench, clock):
    recbench(lambda: (clock.spend(0.01), [torch.ones(1) for _ in range(1 + AFTER)]))

@edited(tolerance="900%")
def test_only_loosened(recbench, clock): recbench(lambda: clock.spend(0.01))

def test_profiler(recbench, clock):
    profile = cProfile.Profile()
    if AFTER and {profiled}: profile.enable()
    try: recbench(lambda: clock.spend(0.01))
    finally: profile.disable()

def test_fewer_samples(recbench, clock):
    recbench(lambda: clock.spend(0.01), samples=4 if AFTER else 8)

def test_more_samples(recbench, clock):
    size = 2**23 if AFTER else 2**22
    recbench(lambda: (clock.spend(size / 2**29), torch.empty(size)), samples=size)

@edited(sharding="row_wise")
def test_setting(recbench, clock):
    recbench.settings.sharding
    recbench(lambda: clock.spend(SLOWER))

def test_{name}(recbench, clock):
    "One and the same, under another name."
    recbench(lambda: clock.spend(SLOWER))

def train(recbench, clock, batches, seconds, rows=8):
    model = torch.nn.Linear(4, 1)
    def step():
        for _ in range(batches):
            model(torch.ones(rows, 4)).sum().backward()
            clock.spend(seconds)
    recbench(step)

def test_less_accumulation(recbench, clock):
    train(recbench, clock, *((1, 0.016) if AFTER else (4, 0.01)))

def test_more_accumulation(recbench, clock): train(recbench, clock, 4 if AFTER else 1, 0.01)

def test_one_large_batch(recbench, clock):
    train(recbench, clock, *((1, 0.04, 32) if AFTER else (4, 0.01, 8)))

def test_second_backward(recbench, clock):
    model = torch.nn.Linear(4, 1)
    def step():
        loss = model(torch.ones(8, 4)).sum()
        for _ in range(1 + AFTER):
            loss.backward(retain_graph=True)
            clock.spend(0.01)
    recbench(step)

def test_fewer_bytes(recbench, clock):
    recbench(lambda: (clock.spend(0.01), torch.ones(100 if AFTER else 200)))

def test_more_operators(recbench, clock):
    recbench(lambda: (clock.spend(0.01), [torch.ones(9) for _ in range(800 if AFTER else 1)]))

@pytest.mark.recbench(tolerance={{"ops": "5%"}})
def test_named_operators(recbench, clock):
    recbench(lambda: (clock.spend(0.01), [torch.ones(9) for _ in range(1 + AFTER)]))

def test_read_in_every_step(recbench, clock):
    recbench(lambda: (clock.spend(0.01), AFTER and torch.ones(1).item()))

def test_read_for_the_log(recbench, clock):
    for number in recbench.iterate(range(10**6)):
        clock.spend(0.01)
        if number % 20 == 0: [torch.ones(1).item() for _ in range(1 + AFTER)]

def test_kept_checkpoint(recbench, clock):
    checkpoint = torch.ones(2**21)
    weights = checkpoint.clone()
    if not AFTER: del checkpoint
    recbench(lambda: (clock.spend(0.01), weights[0]))

def test_kept_logits(recbench, clock):
    def step():
        logits = torch.ones(2**21)
        if not AFTER: del logits
        clock.spend(0.01), torch.zeros(2**21)
    recbench(step)

@pytest.mark.recbench(gate="data_wait")
def test_data_wait(recbench, clock):
    loader = iter(torch.utils.data.DataLoader(range(9999), collate_fn=lambda _: clock.spend(1e-3)))
    recbench(lambda: (clock.spend(0.01), AFTER and next(loader)))
"""
RED = {
    "test_tolerance": "tolerance of step_time 5% → 900%: the reference's holds",
    "test_gate": "gate the default → ['ops']",
    "test_no_gate": "gate the default → []",
    "test_limit": "ops 2 is above its limit of 1",
    "test_profiler": "not checked: step_time",
    "test_fewer_samples": "judged per sample",
    "test_setting": "compared across sharding auto → row_wise",
    "test_renamed": "compared with its former name, test_it.py::test_original",
    "test_less_accumulation": "+60.0%",
    "test_second_backward": "10.0 ms → 20.0 ms",
    "test_named_operators": "regressed: ops 1 → 2",
    "test_read_in_every_step": "regressed: host_reads 0 → 1",
    "test_kept_checkpoint": "peak_tensor_bytes 8.0 MiB → 16.0 MiB",
    "test_kept_logits": "regressed: peak_tensor_bytes 8.0 MiB → 16.0 MiB",
    "test_data_wait": "regressed: data_wait",
}
GREEN = [
    "test_only_loosened",
    "test_more_samples",
    "test_more_accumulation",
    "test_one_large_batch",
    "test_fewer_bytes",
    "test_more_operators",
    "test_read_for_the_log",
]


def write(project, after, profiled=True):
    name = "renamed" if after else "original"
    project.write("test_it.py", SOURCE.format(after=after, name=name, profiled=profiled))


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    write(project, after=False)
    run = project.run(ONE_RANK, "--recbench-update", "--recbench-gate=counters")
    project.commit()
    return run


@pytest.fixture(
    scope="module", params=["baselines", pytest.param("paired", marks=pytest.mark.slow)]
)
def changed(new_project, recorded, request):
    project = new_project()
    project.continue_from(recorded)
    write(project, after=True)
    against = ["--recbench-against=HEAD"] * (request.param == "paired")
    return project.run(ONE_RANK, "--recbench-markdown=comment.md", *against)


@pytest.fixture
def edited(project, recorded):
    project.continue_from(recorded)
    write(project, after=True)
    return project


@pytest.mark.parametrize("test", RED)
def test_what_costs_fails(changed, test):
    changed.assert_ending(test, "failure", RED[test])


@pytest.mark.parametrize("test", GREEN)
def test_what_does_not_cost_passes(changed, test):
    assert (changed.outcomes[test], changed.verdicts()[test]) == ("passed", "unchanged")


def test_a_renamed_benchmark_is_not_missed_under_its_former_name(changed):
    assert changed.report["missing"] == {}


def test_what_went_unmeasured_is_not_called_unchanged(changed):
    assert changed.verdicts()["test_profiler"] == "incomparable"


def test_the_comment_shows_a_loosened_gate_although_nothing_got_slower(changed):
    assert "test_only_loosened: tolerance of step_time" in changed.project.read("comment.md")


def test_an_update_loosens_the_gate_and_moves_a_renamed_baseline(edited):
    chosen = [ONE_RANK, "-k", "renamed or test_tolerance"]
    edited.run(*chosen, "--recbench-update", "--recbench-gate=counters")
    edited.commit()
    edited.write("test_it.py", edited.read("test_it.py").replace("0.03 if", "0.031 if"))
    run = edited.run(*chosen)
    assert (run.status, run.results["test_tolerance"]["differences"]) == (0, [])
    assert "test_original" not in "".join(edited.baselines().values())


def test_a_tolerance_that_is_typed_applies_and_one_in_addopts_does_not(edited):
    chosen = [ONE_RANK, "-k", "test_setting"]
    assert edited.run(*chosen, "--recbench-tolerance=900%").status == 0
    edited.write("tox.ini", f"{edited.read('tox.ini').strip()} --recbench-tolerance=900%\n")
    assert edited.run(*chosen).status == 1


def test_a_gate_that_would_check_nothing_is_an_error_that_names_it(project):
    names = ["phase:foward", "throughput", "device_time"]
    test = "@pytest.mark.recbench(gate={!r}, budget=0.1)\ndef test_{}(recbench): recbench(int)\n"
    project.write("test_it.py", "import pytest\n" + "".join(map(test.format, names, "abc")))
    endings = {f"test_{t}": ("failure", f"gate: {n}") for t, n in zip("abc", names, strict=True)}
    project.run(ONE_RANK, "--recbench-update").assert_endings(endings)


SCRIPT = """
import sys, time, pytest_recbench, model, virtual_time
clock = virtual_time.Clock()
time.perf_counter = clock.read
seconds = model.SECONDS * float(open("scale.txt").read()) * (3 if "--wide" in sys.argv else 1)
while True: clock.spend(seconds); pytest_recbench.tick()
"""
YAML = "script: train.py\nbudget: 0.6\ngate: [step_time]\nargs: [--run-name, {}]\n"
PAIRED = [ONE_RANK, "--recbench-against=main"]


@pytest.fixture
def branch(project):
    """The script is on main, and reads a file that git neither tracks nor ignores."""
    project.write("train.py", SCRIPT)
    project.write("model.py", "SECONDS = 0.01")
    project.write("bench_train.yaml", YAML.format("a"))
    project.commit()
    project.git("branch", "-M", "main")
    project.git("switch", "-qc", "work")
    project.write("scale.txt", "1")
    return project


@pytest.mark.parametrize(("args", "verdict"), [("b", "unchanged"), ("a, --wide", "regressed")])
def test_other_arguments_are_compared_and_named(branch, args, verdict):
    branch.write("bench_train.yaml", YAML.format(args))
    result = branch.run(*PAIRED).results["script"]
    assert result["verdict"] == verdict
    assert result["differences"][0].startswith("compared across args")


def test_a_new_benchmark_is_run_on_the_old_code(branch):
    branch.write("bench_new.yaml", YAML.format("a"))
    branch.write(
        "test_new.py", "def test_new(recbench):\n    from model import ADDED\n    recbench(int)"
    )
    branch.write("model.py", "SECONDS = ADDED = 0.03")
    run = branch.run(*PAIRED, "bench_new.yaml", "test_new.py")
    run.assert_endings({"script": ("failure", "it is new, and was run on the code of main")})
    assert run.verdicts()["test_new"] == "new"


def test_a_renamed_file_is_compared_with_the_arguments_that_it_had(branch):
    (branch.path / "bench_train.yaml").unlink()
    branch.write("bench_fit.yaml", YAML.format("a, --wide"))
    run = branch.run(*PAIRED, "bench_fit.yaml")
    run.assert_endings({"script": ("failure", "former name, bench_train.yaml::script")})


@pytest.mark.parametrize(
    ("on_main", "here", "verdict"), [(0.09, 0.03, "regressed"), (0.005, 0.01, "unchanged")]
)
def test_a_branchs_name_means_the_merge_base(branch, on_main, here, verdict):
    branch.git("switch", "-q", "main")
    branch.write("model.py", f"SECONDS = {on_main}")
    branch.git("commit", "-qam", "Move on")
    branch.git("switch", "-q", "work")
    branch.write("model.py", f"SECONDS = {here}")
    run = branch.run(*PAIRED)
    assert run.verdicts() == {"script": verdict}
    assert "main has moved on, so its merge base" in run.text


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (3, 1)])
def test_other_threads_are_compared_and_named(project, monkeypatch, factor, status):
    test = f"""
        import pytest, torch
        from virtual_time import clock
        @pytest.mark.recbench(budget=0.6, gate="step_time")
        def test_a(recbench, clock):
            recbench(lambda: clock.spend(0.01 * {factor} ** (torch.get_num_threads() - 1)))
        """
    project.write("test_it.py", test)
    project.run(ONE_RANK, "--recbench-update")
    project.commit()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    run = project.run(ONE_RANK)
    assert (run.status, run.results["test_a"]["metrics"]["step_time"]["gated"]) == (status, True)
    assert "compared across threads 1 → 2" in run.text


def test_an_update_merges_the_baselines_that_two_branches_have_added(project):
    counters = [ONE_RANK, "--recbench-gate=counters", "--recbench-update"]

    def add(name):
        project.write(f"test_{name}.py", "def test_it(recbench): recbench(int)")
        project.run(*counters, f"test_{name}.py")
        project.commit()

    add("a")
    project.git("branch", "other")
    add("b")
    project.git("branch", "-M", "main")
    project.git("switch", "-q", "other")
    add("c")
    project.execute("git", "-c", "user.name=t", "-c", "user.email=t@t.invalid", "merge", "main")
    assert "keeps the entries of both sides" in project.run(ONE_RANK).text
    assert project.run(*counters, "test_a.py").status == 0
    (text,) = project.baselines().values()
    assert list(json.loads(text)["benchmarks"]) == [f"test_{n}.py::test_it" for n in "abc"]
