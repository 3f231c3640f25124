import bz2
import copy
import gzip
import json
import lzma
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records import files
from pytest_recbench.workloads.collectives.formats.reading import read_trace


def call(op, size=4, **fields):
    return {"op": op, "dtype": "float32", "input": size, "output": size, **fields}


def wait(entry):
    return {"op": "wait", "entry": entry}


def own(*ranks, **fields):
    header = {"format": 1, "kind": "trace", "steps": 1, "groups": [[0, 1], [0, 1]]}
    return {**header, "ranks": list(ranks), **fields}


def read(folder, document, world_size=2):
    (folder / "trace.json").write_text(json.dumps(document))
    return read_trace(folder / "trace.json", world_size)


REDUCE, OTHER_GROUP = call("all_reduce"), call("all_reduce", group=1)
REFUSALS = {
    "rank 0's entry 1 (all_reduce) has no match on rank 1": own([REDUCE, REDUCE], [REDUCE]),
    "rank 0's entry 0 (barrier) meets rank 1's entry 0 (all_reduce)": own(
        [{"op": "barrier"}, REDUCE], [REDUCE]
    ),
    "entry 0 (all_reduce) waits for rank 1, while rank 1's entry 0 (all_reduce) waits for": own(
        [REDUCE, wait(0), OTHER_GROUP], [OTHER_GROUP, wait(0), REDUCE]
    ),
    "rank 0's entry 0 (recv) waits for rank 1": own(
        *([call("recv", peer=peer), wait(0), call("send", peer=peer)] for peer in (1, 0))
    ),
    "(send) has no match on rank 1": own([call("send", peer=1)], [call("recv", peer=0, tag=1)]),
    "with root 1 instead of 0": own([call("reduce", root=0)], [call("reduce", root=1)]),
    "with dtype int8 instead": own([REDUCE], [call("all_reduce", dtype="int8")]),
    "sends 3 elements to rank 1's entry 0 (all_to_all), which expects 2": own(
        [call("all_to_all", input_splits=[2, 3], input=5)], [call("all_to_all")]
    ),
    "has 2 splits that add up to 3": own(*[[call("all_to_all", input_splits=[1, 2])]] * 2),
    "rank 1's entry 0 (all_reduce) lacks its sizes": own([REDUCE], [{"op": "all_reduce"}]),
    "is for no earlier call": own([wait(1), REDUCE], [REDUCE]),
    "which that rank is not in": own([REDUCE], [REDUCE], groups=[[0]]),
    "recorded on 3 ranks, and this test has 2. Set world_size=3": own(*[[REDUCE]] * 3),
    "it holds no communication": own([], []),
    "has format 3, and this release reads up to 2": own([REDUCE], [REDUCE], format=3),
    "is a profiler trace": {"traceEvents": []},
    "entry 1: all_to_allv lacks out_msg_size, in_split": [
        {"comms": "barrier"},
        {"comms": "all_to_allv", "in_msg_size": 2, "dtype": "int"},
    ],
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_trace_that_would_not_end_is_refused_naming_the_entry(tmp_path, message):
    with pytest.raises(RecbenchError) as refusal:
        read(tmp_path, REFUSALS[message])
    assert message in str(refusal.value)


def test_groups_may_cross_when_nobody_waits_between(tmp_path):
    trace, _ = read(tmp_path, own([REDUCE, OTHER_GROUP], [OTHER_GROUP, REDUCE]))
    assert [call.group for call in trace.ranks[1]] == [1, 0]


def param(rank):
    sizes = {"in_msg_size": 2 + 2 * rank, "out_msg_size": 3, "dtype": "Long"}
    splits = {"in_split": [rank + 1] * 2, "out_split": [1, 2]}
    return [
        {"comms": "init", "pg_id": 3, "global_ranks": [0, 1]},
        {"comms": "all_to_allv", **sizes, **splits, "req": 5, "world_size": 2},
        {"compute": "gemm", "mm_dim": 8},
        {"comms": "Broadcast", **sizes, "in_msg_size": 3, "root": 1, "pg_id": 3, "req": 6},
        {"comms": "wait", "req": 5},
    ]


@pytest.mark.parametrize("packing", ["", ".gz", ".bz2", ".xz", "zip", "gztar"])
def test_params_files_are_read_however_they_are_packed(tmp_path, packing):
    compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}.get(packing)
    path = tmp_path / "trace"
    path.mkdir()
    (path / "._0.json").write_bytes(b"\0")
    for rank in (0, 1):
        raw = json.dumps(param(rank)).encode("utf-8-sig")
        (path / f"{rank}.json{packing if compress else ''}").write_bytes((compress or bytes)(raw))
    if packing and not compress:
        path = tmp_path / shutil.make_archive(str(tmp_path / "packed"), packing, path)
    trace, notes = read_trace(path, 2)
    exchange, broadcast, waiting = trace.ranks[1]
    assert (exchange.op, exchange.dtype, exchange.input_splits) == ("all_to_all", "int64", [2, 2])
    assert (broadcast.root, broadcast.group, waiting.entry) == (1, 1, 0)
    assert notes == ["1 compute kernel in the trace left out"]


def test_missing_damaged_and_oversized_files(tmp_path, monkeypatch):
    def refusal(name, world_size=2):
        with pytest.raises(RecbenchError) as error:
            read_trace(tmp_path / name, world_size)
        return str(error.value)

    assert "No such file" in refusal("none.json")
    assert "holds no .json file" in refusal(".")
    for rank in (0, 2):
        (tmp_path / f"rank{rank}.json").write_text(json.dumps(param(0)))
    assert "no file for rank 1" in refusal(".")
    assert "sizes differ" in refusal("rank0.json")
    assert "one rank's" in refusal("rank0.json")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(json.dumps(param(0)).encode())[:40])
    assert "cut short" in refusal("cut.gz")
    monkeypatch.setattr(files, "MAX_DOCUMENT", 10)
    assert "larger than the limit of 10 B" in refusal("rank0.json")


def execution_trace(groups):
    def node(id_, name, parent, values, types, shapes=(), schema=""):
        inputs = {"values": values, "types": types, "shapes": list(shapes) or [[]] * len(values)}
        attributes = [{"name": "op_schema", "value": schema}]
        return {"id": id_, "name": name, "ctrl_deps": parent, "inputs": inputs, "attrs": attributes}

    def record(id_, parent, name):
        values = [[9, False], ["1", ""], 0, name]
        return node(id_, "record_param_comms", parent, values, ["Tuple", "Tuple", "Int", "String"])

    tensors = ([[[1, 1, 0, 6, 2, "cuda:0"]]], ["GenericList[Tensor(c10::Half)]"], [[[2, 3]]])
    return {
        "nodes": [
            node(1, "## process_group:init ##", 0, [json.dumps(groups)], ["String"]),
            node(2, "c10d::allreduce_", 0, *tensors, "c10d::allreduce_(Tensor[] tensors) -> ()"),
            record(3, 2, "allreduce"),
            record(4, 0, "wait"),
        ]
    }


WORLD = {"pg_name": "0", "ranks": [], "group_size": 2}
EXECUTION = execution_trace([WORLD, {**WORLD, "pg_name": "1"}])


def test_an_execution_trace_gives_sizes_and_waits_or_says_what_it_lacks(tmp_path):
    first, second = read(tmp_path, EXECUTION)[0].ranks[1]
    assert (first.op, first.dtype, first.input, second.entry) == ("all_reduce", "float16", 6, 0)
    with pytest.raises(RecbenchError, match=r"node 2: .* lacks the ranks of this one"):
        read(tmp_path, execution_trace([WORLD]))


JUNK = st.sampled_from([None, -1, 0, 1, 7, 2**70, 0.5, "", "x", [], [[]], [1], {}, True])


@given(st.sampled_from([own([REDUCE, wait(0)], [REDUCE]), param(0), EXECUTION]), JUNK, st.data())
def test_any_damage_gives_a_trace_or_a_refusal(tmp_path_factory, document, junk, data):
    document = part = copy.deepcopy(document)
    while True:
        key = data.draw(st.sampled_from(list(part if isinstance(part, dict) else range(len(part)))))
        if not (isinstance(part[key], dict | list) and part[key] and data.draw(st.integers(0, 5))):
            break
        part = part[key]
    part[key] = junk
    try:
        outcome = len(read(tmp_path_factory.mktemp("damage"), document)[0].ranks) == 2
    except RecbenchError as error:
        outcome = "trace.json" in str(error)
    assert outcome


def comms(name, size=4, **fields):
    return {"comms": name, "in_msg_size": size, "out_msg_size": size, "dtype": "Float", **fields}


@pytest.mark.parametrize("waits", [[], [{"comms": "wait", "req": 9}]])
def test_a_batch_of_messages_is_waited_for_as_a_whole(tmp_path, waits):
    for rank in (0, 1):
        entries = [
            comms("isend", src_rank=rank, dst_rank=1 - rank, use_batch=True, req=1),
            comms("irecv", src_rank=1 - rank, dst_rank=rank, use_batch=True, req=2),
            {"comms": "batch_isend_irecv", "req": 9},
            *waits,
            {"comms": "barrier"},
        ]
        (tmp_path / f"rank{rank}.json").write_text(json.dumps(entries))
    ops = [one.op for one in read_trace(tmp_path, 2)[0].ranks[0]]
    assert ops[:5] == ["send", "recv", "wait", "wait", "barrier"]


def test_an_all_gather_v_without_splits_is_even(tmp_path):
    first = read(tmp_path, [comms("all_gather_v", out_msg_size=8)])[0].ranks[0][0]
    assert (first.op, first.input, first.output) == ("all_gather", 4, 8)


def test_a_world_size_may_be_text(tmp_path):
    assert len(read(tmp_path, [comms("all_reduce", world_size="2")])[0].ranks) == 2


def test_a_trace_that_is_too_long_is_refused_before_its_calls_are_built(tmp_path, monkeypatch):
    monkeypatch.setattr("pytest_recbench.records.traces.MAX_ENTRIES", 10)
    with pytest.raises(RecbenchError, match="12 entries, and the limit is 10"):
        read(tmp_path, [{"comms": "no such collective"}] * 6)


def test_silent_steps_count_between_others_and_not_at_the_ends(tmp_path):
    template, nodes = EXECUTION["nodes"][1], []
    for step in range(6):
        nodes.append({**template, "id": 10 * step + 1, "name": f"ProfilerStep#{step}"})
        nodes += [{**template, "id": 10 * step + 2}] * (step in (1, 4))
    trace = read(tmp_path, {"nodes": nodes})[0]
    assert (trace.steps, [one.step for one in trace.ranks[1]]) == (4, [0, 3])
