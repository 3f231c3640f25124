"""Graphs made by hand, on hardware with round figures."""

import random
from types import SimpleNamespace

import pytest

from pytest_recbench.cli.calibrate import own_memory
from pytest_recbench.cli.main import main
from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import Conditions
from pytest_recbench.records.files import write_file
from pytest_recbench.records.platform import Platform
from pytest_recbench.records.results import BASELINES, BenchmarkResult, MetricResult, Report
from pytest_recbench.simulation.graph import Graph, Lifetime, Node, RankGraph, Shard, TensorUse
from pytest_recbench.simulation.hardware import Hardware, find_hardware, read_hardware
from pytest_recbench.simulation.predict import prediction
from pytest_recbench.simulation.predict.calibration import Example, calibrate
from pytest_recbench.simulation.predict.prediction import predict
from pytest_recbench.simulation.predict.schedule import Costs, Schedule

ROUND = Hardware(
    name="round",
    memory=1000,
    memory_bandwidth=100,
    flops={"fp32": 10, "bf16": 100},
    operator_overhead=0,
    devices_per_host=4,
    host_memory=10_000,
    host_bandwidth=1,
    collective_latency=0,
    within_host={"bandwidth": 10, "latency": 0},
    between_hosts={"bandwidth": 1, "latency": 0},
)


def compute(seconds, **fields):
    return Node(kind="operator", name="mm", flops=10 * seconds, **fields)


def copy(seconds):
    return Node(kind="operator", name="copy_", bytes=100 * seconds)


def reduce(seconds, group="0"):
    """Between two ranks of one host."""
    return Node(kind="collective", name="all_reduce", bytes=10 * seconds, group=group)


def wait(index):
    return Node(kind="wait", name="all_reduce", after=[index])


def rank(number, *nodes, **fields):
    """The nodes are one step's."""
    both = [
        node.model_copy(update={"step": step, "after": [i + step * len(nodes) for i in node.after]})
        for step in range(2)
        for node in nodes
    ]
    fields = {"stands_for": [number], "groups": {"0": (0, 1), "1": (0, 1)}, **fields}
    return RankGraph(rank=number, nodes=both, **fields)


def graph(*ranks, shards=(), test="test_it.py::test_a", **changes):
    return Graph(
        format=1,
        kind="graph",
        id=test,
        conditions=Conditions(method=1, samples=10),
        platform=Platform(device="cuda", world_size=2, simulated="round"),
        hardware=ROUND.model_copy(update=changes),
        cycle=1,
        ranks=list(ranks),
        shards=list(shards),
    )


@pytest.mark.parametrize(
    ("nodes", "changes", "step_time", "exposed"),
    [
        ([reduce(3), wait(0), compute(5)], {}, 8, 3),
        ([reduce(3), compute(5), wait(0)], {}, 5, 0),
        ([reduce(7), compute(5), wait(0)], {}, 7, 7),
        ([reduce(3), compute(5), wait(0)], {"device": "cpu"}, 8, 3),
        ([reduce(3), reduce(4), wait(0), wait(1)], {}, 7, 7),
        ([reduce(3), reduce(4, group="1"), wait(0), wait(1)], {}, 4, 4),
        ([compute(5), compute(4, stream="side")], {}, 5, 0),
        ([compute(5, math="bf16", bytes=200)], {}, 2, 0),
        ([compute(5), compute(5)], {"operator_overhead": 1}, 10, 0),
        ([compute(1), compute(1)], {"operator_overhead": 3}, 6, 0),
        ([compute(5), Node(kind="read", name="item")], {"operator_overhead": 1}, 6, 0),
        ([compute(5)], {"factors": {"matmul": 2}}, 10, 0),
        ([compute(5), copy(1)], {"kernel_latency": 1}, 8, 0),
        ([compute(5), copy(1)], {"kernel_latency": 1, "matmul_latency": 3}, 10, 0),
        ([copy(2), copy(3)], {"cache": 200, "factors": {"cache": 0.5}}, 3, 0),
        (
            [compute(5, inputs=[TensorUse(0, (2, 3), "float32")]), compute(1)],
            {"operators": {"mm float32[2,3]": 20}},
            21,
            0,
        ),
    ],
)
def test_step_time_and_exposed_communication(nodes, changes, step_time, exposed):
    readings, simulation = predict(graph(rank(0, *nodes, stands_for=[0, 1]), **changes))
    assert (readings["step_time"].value, simulation.exposed_communication) == (step_time, exposed)
    assert sum(stretch.seconds for stretch in simulation.critical_path) == step_time
    assert readings["throughput"].value == pytest.approx(20 / step_time, rel=1e-5)


def test_the_busiest_rank_sets_the_step_and_waiting_for_it_is_no_communication():
    light, heavy = (rank(n, compute(t), reduce(1), wait(1)) for n, t in enumerate([2, 6]))
    readings, simulation = predict(graph(light, heavy))
    assert (readings["step_time"].value, simulation.exposed_communication) == (7, 1)
    assert simulation.imbalance == 0.5


def test_ranks_that_would_hang_are_named():
    with pytest.raises(RecbenchError, match="rank 0 is in all_reduce on group 0, rank 1 has ended"):
        Schedule(graph(rank(0, reduce(1)), rank(1, compute(1))))


@pytest.mark.parametrize(
    ("name", "members", "fields", "seconds"),
    [
        ("all_reduce", range(4), {}, 2 * 3 / 4 * 80 / 10),
        ("all_reduce", range(8), {}, 2 * 7 / 8 * 80 / 4),
        ("all_reduce", [0, 4], {}, 80 / 1),
        ("all_gather", range(4), {}, 3 * 80 / 10),
        ("reduce_scatter", range(4), {}, 3 / 4 * 80 / 10),
        ("broadcast", range(4), {}, 80 / 10),
        ("all_to_all", range(4), {"sends": [20] * 4, "receives": [20] * 4}, 60 / 10),
        ("all_to_all", range(8), {"sends": [10] * 8, "receives": [0] * 7 + [90]}, 90 / 1),
        ("send", range(8), {"sends": [0, 80] + [0] * 6}, 80 / 10),
        ("all_reduce", [0], {}, 0),
    ],
)
def test_a_collective_costs_by_kind_size_and_group(name, members, fields, seconds):
    node = Node(kind="collective", name=name, bytes=80, **fields)
    assert sum(Costs(ROUND, 4).exchanging(node, 0, list(members)).values()) == pytest.approx(
        seconds
    )


@pytest.mark.parametrize(
    ("size", "seconds"),
    [
        pytest.param(0, 15e-6, id="LL starts soonest"),
        pytest.param(2**21, 40.6e-6 + 1.75 * 2**21 / 138e9, id="LL128"),
        pytest.param(2**30, 56e-6 + 1.75 * 2**30 / 150e9, id="Simple fills the link"),
    ],
)
def test_an_all_reduce_takes_nccls_fastest_protocol_for_its_size(tmp_path, size, seconds):
    node = Node(kind="collective", name="all_reduce", bytes=size)
    cost = Costs(find_hardware("v100", tmp_path), 8).exchanging(node, 0, range(8))
    assert sum(cost.values()) == pytest.approx(seconds)


def shard(table, on, weights, **fields):
    return Shard(table=table, sharding="table_wise", rank=on, width=1, weights=weights, **fields)


def test_memory_peaks_while_tensors_live_and_an_uncaptured_rank_can_overflow():
    storages = [
        Lifetime(bytes=100, role="weights"),
        Lifetime(bytes=50, role="activations", born=2, freed=4),
        Lifetime(bytes=30, role="buffers", born=3),
        Lifetime(bytes=999, role="activations", born=0, freed=2),
    ]
    captured = rank(0, compute(1), compute(1), storages=storages, stands_for=[0, 1])
    tables = [shard("small", 0, 10), shard("user", 1, 500, optimizer_state=20)]
    readings, simulation = predict(graph(captured, shards=tables))
    parts = {"weights": 600, "optimizer state": 20, "activations": 50, "buffers": 30}
    assert (readings["peak_memory"].parts, simulation.overflow) == (parts, None)
    assert [used for _, used in simulation.devices[0].memory] == [670, 700]

    _, simulation = predict(graph(captured, shards=[*tables, shard("item", 1, 301)]))
    assert simulation.overflow.startswith("rank 1 overflows: it needs 1001 B to 1.1 KiB")
    assert "its tables: user 520 B (table_wise), item 301 B (table_wise)" in simulation.overflow
    _, simulation = predict(graph(captured, shards=[shard("cold", 1, 0, in_host=10_001)]))
    assert simulation.overflow.startswith("host 0 overflows")


@pytest.mark.parametrize(("size", "doubtful"), [(900, False), (901, True), (1000, True)])
def test_a_peak_within_the_predictions_error_of_the_room_may_overflow(size, doubtful):
    captured = rank(0, compute(1), stands_for=[0, 1])
    _, simulation = predict(graph(captured, shards=[shard("user", 1, size)]))
    assert (simulation.overflow or "").startswith("rank 1 may overflow") == doubtful


def test_an_operators_scratch_counts_only_while_it_runs():
    sort = Node(kind="lookup", name="lookup_backward", scratch=300)
    storages = [Lifetime(bytes=600), Lifetime(bytes=200, born=2, freed=3)]
    readings, simulation = predict(graph(rank(0, compute(1), sort, storages=storages)))
    assert (readings["peak_memory"].value, simulation.memory_range) == (900, (800, 1000))


@pytest.mark.parametrize(("second", "fits"), [(400, True), (390, True), (200, False)])
def test_blocks_that_a_gpus_allocator_cannot_reuse_widen_the_range(second, fits):
    storages = [
        Lifetime(bytes=400),
        Lifetime(bytes=400, born=2, freed=3),
        Lifetime(bytes=second, born=3, freed=4),
    ]
    readings, simulation = predict(graph(rank(0, compute(1), compute(1), storages=storages)))
    assert readings["peak_memory"].value == simulation.memory_range[0] == 800
    assert (simulation.overflow is None) == fits


def test_calibrating_finds_the_size_of_the_cache():
    truth = {"cache": 2**23, "factors": {"cache": 0.25}}
    examples = []
    for power in range(19, 27):
        captured = rank(0, Node(kind="operator", name="copy_", bytes=2**power))
        examples.append(Example(graph(captured), Schedule(graph(captured, **truth)).step_time))
    ours = calibrate(ROUND, examples)
    assert ours.cache == 2**23
    assert ours.factors == pytest.approx({"cache": 0.25, "memory": 1}, rel=0.02)


def test_calibrating_leaves_out_the_process_and_what_other_tests_left_in_it():
    mib, examples = 2**20, []
    for number in range(1, 6):
        scatter = Node(kind="collective", name="reduce_scatter", bytes=number * mib, group="0")
        captured = rank(0, scatter, storages=[Lifetime(bytes=100 * mib)])
        left, own = 7 * (number % 3) * mib, (100 + 2 * number) * mib
        peak = MetricResult(
            **{"value": 340 * mib + left + own, "unit": "B", "idle": 300 * mib},
            **{"code": [40 * mib], "leftovers": [left], "launches": [1]},
            **{"verdict": "new", "gated": True, "tolerance": 0.05},
        )
        memory = own_memory([SimpleNamespace(metrics={"peak_memory": peak})])
        examples.append(Example(graph(captured, device="cpu"), 1.0, *memory))
    ours = calibrate(examples[0].graph.hardware, examples)
    assert (ours.scratch, ours.collective_scratch, ours.reserved_memory) == (0, 2, 340 * mib)


def test_calibrating_without_an_all_gather_keeps_its_scratch_memory():
    captured = rank(0, compute(1), storages=[Lifetime(bytes=2**20)])
    example = Example(graph(captured, device="cpu"), 1.0, 2**21, 2**20)
    preset = example.graph.hardware.model_copy(update={"collective_scratch": 4})
    assert calibrate(preset, [example]).collective_scratch == 4


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_has_one_representative_and_the_widest_is_captured(seed):
    generator = random.Random(seed)
    widths = [generator.randint(0, seed) for _ in range(64)]
    shards = [shard("t", n, 1).model_copy(update={"width": w}) for n, w in enumerate(widths)]
    chosen = prediction.choose(RankGraph(rank=0), shards, 64)
    assert sorted(rank for ranks in chosen.values() for rank in ranks) == list(range(64))
    assert next(iter(chosen)) == 0
    assert len(chosen) <= min(7, len(set(widths)))
    assert max(widths[rank] for rank in chosen) == max(widths)


def test_calibrating_recovers_the_factors_that_made_the_timings(tmp_path, capsys):
    generator, results = random.Random(0), []
    truth = {"matmul": 3.0, "all_reduce.within_host.transfer": 1.5}
    for number in range(12):
        nodes = [compute(generator.randint(1, 20)), reduce(generator.randint(1, 20)), wait(1)]
        test = f"test_it.py::test_{number}"
        storages = [Lifetime(bytes=100), Lifetime(bytes=10 * number, born=3, freed=5)]
        captured = rank(0, *nodes, storages=storages)
        prediction.save(graph(captured, test=test), tmp_path / "graphs" / str(number))
        time = Schedule(graph(rank(0, *nodes), factors=truth)).step_time * generator.gauss(1, 0.01)
        step = MetricResult(value=time, unit="s", verdict="new", gated=True, tolerance=0.05)
        peak = step.model_copy(update={"value": 100 + 15 * number, "unit": "B"})
        platform = Platform(device="cuda", world_size=2, gpu="Real")
        results.append(
            BenchmarkResult(
                **{"id": test, "device": "cuda", "world_size": 2, "platform": platform},
                **{"method": 1, "samples": 10 + (number == 0), "compared_with": BASELINES},
                **{"verdict": "new", "metrics": {"step_time": step, "peak_memory": peak}},
            )
        )
    write_file(tmp_path / "real.json", Report(format=1, benchmarks=results))
    paths = [str(tmp_path / name) for name in ("real.json", "graphs")]
    assert main(["calibrate", *paths, f"--output={tmp_path}/ours.yaml"]) == 0
    ours = read_hardware(tmp_path / "ours.yaml")
    assert (ours.name, ours.calibrated) == ("ours", True)
    assert ours.factors == pytest.approx(truth, rel=0.05)
    assert (ours.scratch, ours.reserved_memory) == (0.5, 0)
    readings, _ = predict(graph(captured, scratch=ours.scratch))
    assert readings["peak_memory"].value == peak.value
    assert "fitted to 11 benchmarks on 2 × Real" in ours.sources[-1]  # one has another workload
    assert main(["calibrate", paths[0], f"--output={tmp_path}/none.yaml"]) == 2
    assert "none of 0 graphs" in capsys.readouterr().err
