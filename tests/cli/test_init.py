import os
import subprocess
import sys

import pytest

from pytest_recbench.cli.main import main


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_bare_project_gets_a_benchmark_a_workflow_and_an_ini_file(tmp_path):
    assert main(["init"]) == 0
    wanted = {"benchmarks/test_training_step.py", ".github/workflows/benchmarks.yml", "pytest.ini"}
    assert files_of(tmp_path).keys() >= wanted


def test_the_workflow_runs_the_benchmarks_that_the_project_has(tmp_path):
    files = {
        "bench_train.yaml": "script: train.py",
        "my tests/test_speed.py": "def test_step(model,\n    recbench): pass",
        "my tests/test_other.py": "def test_other(): pass",
        "benchmarks/ranker/bench_a.yaml": "model: dlrm",
        "bench_results.json": "{}\n{}",
        ".venv/bench_other.yaml": "script: train.py",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert main(["init"]) == 0
    workflow = (tmp_path / ".github/workflows/benchmarks.yml").read_text()
    assert "\"bench_train.yaml benchmarks/ 'my tests/test_speed.py' --recbench-cpus 2" in workflow
    assert not (tmp_path / "benchmarks/test_training_step.py").exists()


def test_no_file_is_overwritten(tmp_path):
    main(["init"])
    for name in files_of(tmp_path):
        (tmp_path / name).write_text("mine")
    assert main(["init"]) == 0
    assert set(files_of(tmp_path).values()) == {b"mine"}


def test_a_projects_own_configuration_is_not_hidden_by_a_new_file(tmp_path, capsys):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]\naddopts = '-ra'\n")
    main(["init"])
    assert not (tmp_path / "pytest.ini").exists()
    assert 'recbench_settings = ["tolerance=5%"' in capsys.readouterr().out


def test_terminating_init_stops_its_trial_and_removes_its_scratch_folder(tmp_path):
    (tmp_path / "temp").mkdir()
    (tmp_path / "conftest.py").write_text(
        "import os, signal, time\n"
        "try:\n"
        "    os.kill(os.getppid(), signal.SIGTERM)\n"
        "    time.sleep(60)\n"
        "except KeyboardInterrupt:\n"
        "    open('interrupted', 'w').close()\n"
        "os._exit(0)\n"
    )
    variables = {"TMPDIR": str(tmp_path / "temp"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest_recbench", "init", "--", "python", "train.py"]
    subprocess.run(command, env=os.environ | variables, timeout=300)
    assert (tmp_path / "interrupted").exists()
    assert not list((tmp_path / "temp").iterdir())
