"""What is counted on real ranks."""

import json
import re

import pytest

STEP = """
import pytest, torch, torch.distributed as dist
PLANTED = {}

@pytest.mark.parametrize("plant", ["nothing", "all_reduce", "payload", "copy", "item", "tolist"])
def test_step(recbench, plant):
    plant = PLANTED and plant
    x, weight = torch.ones(16, 32), torch.ones(32, 8)
    payload = torch.ones(2**20 * (2 if plant == "payload" else 1))
    def step():
        y = x @ weight
        dist.all_reduce(payload)
        dist.all_reduce(y)
        if plant == "all_reduce": dist.all_reduce(payload)
        if plant == "copy": y.clone()
        if plant == "item" and recbench.rank == 1: y[0, 0].item()
        if plant == "tolist": y.tolist()
    recbench(step)
"""


@pytest.fixture(scope="module")
def recorded(new_project):
    project = new_project()
    project.write("test_it.py", STEP.format(False))
    return project.run("--recbench-gate=counters", "--recbench-update")


@pytest.fixture(scope="module")
def planted(new_project, recorded):
    project = new_project()
    project.continue_from(recorded)
    project.write("test_it.py", STEP.format(True))
    return project.run("--recbench-gate=counters")


def test_counters_are_exact(recorded):
    metrics = recorded.results["test_step[nothing]"]["metrics"]
    assert {
        name: metric["value"] for name, metric in metrics.items() if name != "python_calls"
    } == {
        "ops": 1,
        "flops": 2 * 16 * 32 * 8,
        "allocated_bytes": 16 * 8 * 4,
        "collective_calls": 2,
        "collective_bytes": 4 * 2**20 + 16 * 8 * 4,
        "host_reads": 0,
        "gc_collections": 0,
        "retained_bytes": 0,
        "child_retained_bytes": 0,
        "peak_tensor_bytes": 4 * (2**20 + 16 * 32 + 32 * 8 + 16 * 8),
    }


def test_the_same_step_counts_the_same_again(planted):
    assert planted.verdicts()["test_step[nothing]"] == "unchanged"


@pytest.mark.parametrize(
    ("plant", "named"),
    [
        ("all_reduce", "all_reduce 2 → 3 calls, +4.0 MiB"),
        ("payload", "all_reduce 2 → 2 calls, +4.0 MiB"),
        ("copy", "clone 0 B → 512 B"),
        ("item", "item 0 → 1 reads"),
        ("tolist", "tolist 0 → 1 reads"),
    ],
)
def test_a_failure_names_what_was_added(planted, plant, named):
    assert named in planted.messages[f"test_step[{plant}]"]


@pytest.fixture(scope="module")
def irregular(new_project):
    project = new_project()
    project.write(
        "test_it.py",
        """
        import itertools, os, torch, torch.distributed as dist

        def test_varies_by_step(recbench):
            sizes = itertools.count(1)
            recbench(lambda: torch.ones(next(sizes)))

        def test_varies_by_process(recbench):
            recbench(lambda: torch.ones(os.getpid()))

        def test_compiled(recbench):
            events = []
            def backend(graph, inputs):
                events.append("compiled")
                return lambda *args: events.append("ran compiled") or graph(*args)
            compiled = torch.compile(lambda x: x.sin() + 1, backend=backend)
            def step():
                events.append("step")
                dist.all_reduce(compiled(torch.ones(4)))
            recbench(step)
            assert events.count("compiled") == 1
            assert events.count("ran compiled") == events.count("step")
        """,
    )
    return project.run("--recbench-gate=counters", "--recbench-update")


def test_unstable_and_compiled_steps_pass(irregular):
    assert irregular.status == 0


def test_only_the_counter_that_differs_between_launches_is_unstable(irregular):
    assert irregular.unstable().keys() == {"test_varies_by_process"}
    assert list(irregular.unstable()["test_varies_by_process"]) == ["allocated_bytes"]


def test_a_counter_that_varies_alike_in_every_launch_is_kept_step_by_step(irregular):
    allocated = irregular.results["test_varies_by_step"]["metrics"]["allocated_bytes"]
    assert allocated["by_pass"][:3] == [16, 20, 24]


def test_an_unstable_counter_is_shown_with_its_range(irregular):
    assert re.search(r"allocated_bytes differs between launches \(.*B to .*B\)", irregular.text)


def test_a_strict_check_straight_after_the_update_passes(irregular, project):
    project.continue_from(irregular)
    strict = ["--recbench-strict", "--recbench-cpus=2", "--recbench-gate=counters"]
    assert project.run(*strict, "-k", "varies").status == 0


def test_an_unstable_counter_is_saved_with_a_value_for_each_launch(irregular):
    (text,) = irregular.project.baselines().values()
    entry = json.loads(text)["benchmarks"]["test_it.py::test_varies_by_process"]
    assert len(entry["metrics"]["allocated_bytes"]["by_pass"]) == 2


def test_a_compiled_step_counts_its_collectives_and_recompiles(irregular):
    metrics = irregular.results["test_compiled"]["metrics"]
    assert {"collective_calls", "collective_bytes", "recompiles"} < set(metrics)
    assert "ops" not in metrics
    assert metrics["collective_bytes"]["value"] == 16


def test_a_compiled_step_says_why_its_operators_are_not_counted(irregular):
    assert "torch.compile" in irregular.results["test_compiled"]["unavailable"]["ops"]
