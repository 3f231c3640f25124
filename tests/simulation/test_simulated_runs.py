"""One simulated run: its graphs, its reports, and what it cannot simulate."""

import csv
import gzip
import json
from pathlib import Path

import pytest

from pytest_recbench.simulation.graph import read_graph

H100 = "--recbench-simulate=h100"


AT_SCALE = """
import pytest

@pytest.mark.recbench(tables=2, rows=20_000_000, sharding="row_wise")
@pytest.mark.recbench(batch_size=64, pooling_factor=2, world_size=[8, 16])
def test_scale(recbench, train_step):
    recbench(train_step)
"""


ENDINGS = {
    "test_selection": ("failure", "cannot simulate aten::nonzero"),
    "test_no_kernel": ("failure", "cannot simulate ours::on_gpus"),
    "test_plain": ("skipped", "it is no benchmark"),
    "test_serving": ("skipped", "infer_step cannot be simulated"),
    "test_no_plan": ("error", "The largest: table_0 95.4 GiB (table_wise)"),
}


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.copy(Path(__file__).parent / "cases/steps.py", "test_it.py")
    project.write("test_scale.py", AT_SCALE)
    forms = [f"--recbench-{form}=out.{form}" for form in ("html", "markdown", "csv")]
    return project.run("--gpus=16", H100, "--recbench-profile=profiles", *forms)


def folder_of(run, test):
    (folder,) = run.project.path.glob(f"profiles/{test}-*")
    return folder


def graph_of(run, test):
    return read_graph(folder_of(run, test) / "graph.json")


@pytest.fixture
def step(run):
    """The one kind of rank in `test_graph`, and the nodes of its measured step by index."""
    graph = graph_of(run, "test_graph")
    (rank,) = graph.ranks
    return rank, {i: node for i, node in enumerate(rank.nodes) if graph.counts(node)}


def named(nodes, name):
    ((index, node),) = [(i, node) for i, node in nodes.items() if node.name == name]
    return index, node


def collectives(nodes):
    return [node for node in nodes.values() if node.kind == "collective"]


def test_what_cannot_be_simulated_says_why_and_the_rest_passes(run):
    run.assert_endings(ENDINGS)


def test_a_custom_operator_has_its_phase_and_shapes(step):
    _, nodes = step
    _, regroup = named(nodes, "ours::regroup")
    assert regroup.phase == "mine"
    assert [use.shape for use in regroup.outputs] == [(4096, 4096), (4096, 8), ()]


def test_an_output_lives_from_its_operator_until_it_is_freed(step):
    rank, nodes = step
    index, regroup = named(nodes, "ours::regroup")
    lifetime = rank.storages[regroup.outputs[0].storage]
    assert (lifetime.bytes, lifetime.born) == (2**26, index)
    assert lifetime.freed > index


def test_collectives_have_their_dependencies_and_sizes(step):
    _, nodes = step
    index, _ = named(nodes, "ours::regroup")
    first, _, last = collectives(nodes)
    assert (first.after, last.bytes) == ([index], 4)


def test_two_groups_of_the_same_ranks_stay_apart(step):
    rank, nodes = step
    first, second, _ = collectives(nodes)
    assert first.group != second.group
    assert rank.groups[first.group] == rank.groups[second.group] == tuple(range(8))


def test_a_product_has_its_flops(step):
    _, nodes = step
    _, product = named(nodes, "mm")
    assert product.flops == 2 * 4096 * 4096 * 8


def test_an_asynchronous_collective_overlaps_what_follows(step):
    _, nodes = step
    _, product = named(nodes, "mm")
    first, second, _ = collectives(nodes)
    assert max(second.start, product.start) < first.end


def test_the_trace_has_a_track_for_each_group(run):
    folder = folder_of(run, "test_graph")
    events = json.loads(gzip.decompress((folder / "simulated.trace.json.gz").read_bytes()))
    tracks = [e["args"]["name"] for e in events["traceEvents"] if e["name"] == "thread_name"]
    assert sum(track.endswith("ranks 0-7") for track in tracks) == 2


def test_a_pipeline_has_a_stream_for_its_input_distribution(run):
    graph = graph_of(run, "test_gpu_only")
    assert {node.stream for node in graph.ranks[0].nodes} == {"compute", "input distribution"}


def test_the_optimizers_state_is_in_the_peak_memory(run):
    memory = run.results["test_gpu_only"]["metrics"]["peak_memory"]["parts"]
    assert 1.99 < memory["optimizer state"] / memory["weights"] < 2.01


def test_values_read_by_the_host_are_remarked_on(run):
    assert "in a simulation they are 0" in run.results["test_gpu_only"]["notes"][0]


def test_a_cached_table_is_split_between_host_and_device(run):
    graph = graph_of(run, "test_uvm")
    assert (graph.shards[0].in_host, graph.shards[0].weights) == (64 * 64 * 4, 3277)


def test_quantized_communication_has_its_dtype(run):
    graph = graph_of(run, "test_uvm")
    sent = [node for node in graph.ranks[0].nodes if node.name == "reduce_scatter"]
    assert sent[0].inputs[0].dtype == "bfloat16"


def test_the_page_charts_scaling_and_memory(run):
    page = run.project.read("out.html")
    assert "Simulated samples per device, by world size: test_scale.py::test_scale" in page
    assert "Simulated memory over time" in page


def test_the_markdown_says_that_it_was_simulated(run):
    assert "(simulated)" in run.project.read("out.markdown")


def test_every_figure_of_the_csv_names_the_hardware(run):
    with (run.project.path / "out.csv").open() as file:
        assert {row["simulated"] for row in csv.DictReader(file) if row["metric"]} == {"h100"}


def test_a_graph_of_an_earlier_release_opens(run, tmp_path):
    path = next(run.project.path.rglob("graph.json"))
    data = json.loads(path.read_text())
    data["conditions"]["instruments"] = 2
    (tmp_path / "graph.json").write_text(json.dumps(data))
    assert read_graph(tmp_path / "graph.json") == read_graph(path)
