import json
import tarfile

import pytest
from support.profiles import event, label, profile_of

from pytest_recbench.cli.main import main
from pytest_recbench.diagnosis.profiles import profile_of_traces


def microseconds(times):
    return {name: round(time * 1e6) for name, time in times.items() if time}


def cpu_rank(late):
    sequence = {"Sequence number": 7}
    return [
        label("recbench::step", 0, 1000),
        label("[lookup]_[ebc]_[table_wise]", 0, 100),
        event("fbgemm::lookup", 0, 100),
        label("recbench::layer Model.top", 100, 200),
        event("aten::linear", 100, 200),
        event("aten::addmm", 110, 180, **sequence),
        label("## backward ##", 300, 500),
        event("autograd::engine::evaluate_function: AddmmBackward0", 300, 100 + late, **sequence),
        event("c10d::allreduce_", 400 + late, 1),
        label("gloo:all_reduce", 401 + late, 399 - late, tid=2),
        label("own", 800, 150),
        label("Optimizer.step#SGD.step", 800, 100),
        event("aten::add_", 800, 100),
    ]


def test_every_moment_is_charged_once_and_waiting_is_told_from_moving_data():
    lines = [
        (0, "a.py:1\nloss = model(x)"),
        (300, "a.py:2\nloss.backward()"),
        (900, "a.py:3\nlog()"),
    ]
    profile = profile_of(cpu_rank(0), cpu_rank(300), lines=lines)
    early, late = (microseconds(rank.spent) for rank in profile.ranks)
    assert early == {"compute": 500, "host": 100, "communication": 100, "waiting": 300}
    assert late == {"compute": 800, "host": 100, "communication": 100}
    assert microseconds(profile.ranks[0].phases) == {
        "lookup": 100,
        "dense forward": 200,
        "backward": 500,
        "own: optimizer": 100,
        "own": 50,
        "other": 50,
    }
    first = profile.breakdown[0]
    assert (first.kind, first.phase, first.name, first.place, first.code) == (
        "compute",
        "backward",
        "Model.top",
        "a.py:1",
        "loss = model(x)",
    )
    assert profile.breakdown[0].rank == 1


def test_a_kernel_is_charged_to_what_launched_it_and_hidden_communication_is_free():
    profile = profile_of(
        [
            label("ProfilerStep#3", 0, 500),
            label("## forward ##", 0, 20),
            event("aten::mm", 0, 20),
            event("cudaLaunchKernel", 5, 5, "cuda_runtime", correlation=1),
            event("c10d::alltoall_base_", 20, 20),
            event("cudaLaunchKernel", 25, 5, "cuda_runtime", correlation=2),
            event("sgemm", 100, 300, "kernel", 7, correlation=1),
            event("ncclDevKernel_SendRecv", 200, 400, "kernel", 8, correlation=2),
        ]
    )
    assert microseconds(profile.ranks[0].spent) == {
        "compute": 300,
        "communication": 200,
        "host": 100,
    }
    first, second = profile.breakdown[:2]
    assert (first.phase, first.operators, second.name) == (
        "dense forward",
        {"mm": 3e-4},
        "all_to_all",
    )


def covered(events):
    return len({t for e in events for t in range(e["ts"], e["ts"] + e["dur"])})


def test_the_v100_traces_add_up_to_their_events(public_data, tmp_path, capsys):
    path = public_data / "traces/dlrm_kineto.tar.gz"
    profile, numbers = profile_of_traces([path])
    assert numbers == list(range(8))
    with tarfile.open(path) as archive:
        documents = [json.load(archive.extractfile(file)) for file in archive if file.isfile()]
    for document in documents:
        rank, events = profile.ranks[document["distributedInfo"]["rank"]], document["traceEvents"]
        (step,) = [e for e in events if e["name"].startswith("ProfilerStep")]
        on_gpu = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
        on_gpu = [e for e in on_gpu if e["ts"] >= step["ts"]]
        whole = max(e["ts"] + e["dur"] for e in [step, *on_gpu]) - step["ts"]
        computing = covered(e for e in on_gpu if not e["name"].startswith("nccl"))
        spent = {name: time * 1e6 for name, time in rank.spent.items()}
        assert spent["compute"] == pytest.approx(computing, abs=1)
        exposed = spent["communication"] + spent["waiting"]
        assert exposed == pytest.approx(covered(on_gpu) - computing, abs=1)
        assert sum(spent.values()) == pytest.approx(whole, abs=1)
        assert sum(rank.phases.values()) * 1e6 == pytest.approx(whole, abs=1)
        assert len(rank.phases) == 7, "every phase is recognised"
    assert main(["report", str(path), "--html", str(tmp_path / "page.html")]) == 0
    assert "input distribution" in capsys.readouterr().out
    assert "rank 7" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"nodes": []}, "neither a recbench report nor a trace"),
        ({"traceEvents": []}, "holds no operators"),
        ({"traceEvents": [{"ph": "X", "ts": 1, "name": "a"}]}, "is damaged"),
    ],
)
def test_other_files_are_refused(tmp_path, capsys, document, message):
    (tmp_path / "trace.json").write_text(json.dumps(document))
    assert main(["report", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
