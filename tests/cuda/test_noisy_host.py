"""A longer kernel in a step whose launches differ by their host's waits, on the stand-in."""

import pytest

BENCHMARK = """
import time, torch
from pathlib import Path
from model import step

def test_before_it(recbench):
    recbench(lambda: torch.cuda._sleep(20_000_000))

def test_step(recbench):
    launches = Path({launches!r})
    launches.write_text(launches.read_text() + ".")
    wait = (0.0, 0.001, 0.0005)[len(launches.read_text()) % 3]
    recbench(lambda: (step(), torch.cuda.synchronize(), time.sleep(wait)))
"""
KERNELS = [f"    torch.cuda._sleep(CYCLES[{number}])\n" for number in range(10)]
MODEL = "import torch\ndef step():\n" + "".join(KERNELS) + "CYCLES = [2_000_000] * 10\n"


@pytest.fixture(scope="module", params=["stored", "paired"])
def result(new_stand_in_project, request):
    project, options = new_stand_in_project(gpus=1), ["--gpus=1", "--recbench-budget=1"]
    project.write("launches", "")
    project.write("test_it.py", BENCHMARK.format(launches=str(project.path / "launches")))
    project.write("model.py", MODEL)
    if request.param == "stored":
        project.run(*options, "--recbench-update")
    else:
        project.commit()
        options.append("--recbench-against=HEAD")
    project.write("model.py", MODEL + "CYCLES[3] += 2_400_000\n")
    return project.run(*options).results["test_step"]


def test_the_kernels_give_the_verdict(result):
    step_time = result["metrics"]["step_time"]
    assert step_time["verdict"] == "regressed"
    assert "measured on the step's kernels" in step_time["detail"][0]
    assert step_time["change"] * step_time["baseline"] == pytest.approx(0.0012, rel=0.05)


def test_the_diagnosis_names_the_kernels_line(result):
    assert "model.py:6" in result["diagnosis"][0]
