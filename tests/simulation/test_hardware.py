import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_recbench.errors import RecbenchError
from pytest_recbench.simulation.hardware import (
    FACTORS,
    PRESETS,
    find_hardware,
    read_hardware,
    write_hardware,
)

H100 = (PRESETS / "h100.yaml").read_text()


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return find_hardware("mine.yaml", tmp_path)


def test_presets_name_their_sources_and_each_gpu_outdoes_the_last(tmp_path):
    gpus = [find_hardware(name, tmp_path) for name in ("v100", "A100", "h100")]
    assert all(gpu.sources and not gpu.calibrated for gpu in gpus)
    for figure in ("memory_bandwidth", "host_bandwidth"):
        assert getattr(gpus[0], figure) < getattr(gpus[1], figure) < getattr(gpus[2], figure)
    assert (gpus[2].memory, gpus[2].between_hosts.bandwidth) == (80 * 2**30, 50e9)
    assert gpus[2].operator_overhead == pytest.approx(8e-6)


def test_the_digest_follows_the_figures_and_not_how_they_are_written(tmp_path):
    digest = read(tmp_path, H100).digest()
    respelt = H100.replace(" 50GB/s", " 50_000_000_000").replace("8us", "8e-6")
    respelt = respelt.replace("name: h100", "name: ours").replace("\n", "\r\n")
    assert read(tmp_path, H100.replace("450GB/s", "4.5e11"), "utf-8-sig").digest() == digest
    assert read(tmp_path, respelt).digest() == digest
    assert read(tmp_path, H100.replace("80GiB", "94GiB")).digest() != digest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 2", "has format 2, and this release reads up to 1"),
        ("format: 1", "", "those begin with `format: 1`"),
        ("memory_bandwidth", "memory_bandwith", "did you mean 'memory_bandwidth'"),
        ("memory: 80GiB", "memory: lots", "memory: write a number of bytes"),
        ("memory: 80GiB", "memory: 1GiB\nmemory: 2GiB", "'memory' is given twice"),
        ("memory: 80GiB", "memory: 1GiB", "reserved_memory leaves nothing"),
        (
            "kernel_latency: 3.7us",
            "kernel_latency: -2us",
            "kernel_latency: Input should be greater",
        ),
        (" 50GB/s", " 400Gb/s", "between_hosts.bandwidth: that reads as bits"),
        ("fp32: 67e12, ", "", "flops: give fp32"),
        ("devices_per_host: 8", "", "devices_per_host: Field required"),
        ("name: h100", "name: h100\nfactors: {matmull: 2}", "did you mean 'matmul'"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(RecbenchError, match=r"mine\.yaml") as error:
        read(tmp_path, H100.replace(old, new, 1))
    assert message in str(error.value)


def test_an_unknown_name_gets_the_nearest(tmp_path):
    with pytest.raises(RecbenchError, match="did you mean 'h100'"):
        find_hardware("h1000", tmp_path)


@settings(max_examples=25)
@given(
    factors=st.dictionaries(st.sampled_from(FACTORS), st.floats(1e-6, 1e6)),
    operators=st.dictionaries(st.text(min_size=1, max_size=30), st.floats(0, 10), max_size=3),
    reserved=st.integers(0, 2**35),
)
def test_a_written_file_reads_back_the_same(tmp_path_factory, factors, operators, reserved):
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    changes = {"factors": factors, "operators": operators, "reserved_memory": reserved}
    hardware = find_hardware("h100", path).model_copy(update={**changes, "calibrated": True})
    write_hardware(path, hardware)
    assert read_hardware(path) == hardware
