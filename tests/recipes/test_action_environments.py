"""The environments that the action builds, from wheels in a local folder."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.github import run_action

pytestmark = pytest.mark.slow
BENCHMARK = """
import pytest, speedy

@pytest.mark.recbench(budget=2)
def test_step(recbench):
    recbench(speedy.work)
"""
LOOP = "import pytest_recbench, speedy, torch\nwhile True: speedy.work(); pytest_recbench.tick()"
PYPROJECT = (
    '[project]\nname = "shop"\nversion = "1"\nrequires-python = ">=3.10"\ndependencies = ["{}"]'
)
SECONDS = {"1.0": 0.005, "1.1": 0.005, "2.0": 0.015}
NO_DOCTOR = """
python() {{
  if [ "$3" = doctor ]; then echo "${{@:3}}" >> {log}
  elif [ "$3 $5" = "install --index-url" ]; then echo "$6" >> {log}
  elif [[ "$2" =~ find_spec\\(\\'({hidden})\\' ]]; then return 1
  else command python "$@"
  fi
}}
"""
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version, seconds in SECONDS.items():
        with zipfile.ZipFile(folder / f"speedy-{version}-py3-none-any.whl", "w") as wheel:
            info = f"speedy-{version}.dist-info"
            wheel.writestr("speedy.py", f"import time\ndef work(): time.sleep({seconds})")
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: speedy\nVersion: {version}"
            )
            wheel.writestr(
                f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
            )
            wheel.writestr(f"{info}/RECORD", "")
    return folder


class Runner:
    """A self-hosted runner, whose Python has torch and the plugin. It keeps all its files."""

    def __init__(self, project, folder, wheels):
        self.project, self.folder, self.context = project, folder, {}
        self.environment = project.environment | {
            **dict.fromkeys(["PIP_FIND_LINKS", "UV_FIND_LINKS"], str(wheels)),
            **dict.fromkeys(["PIP_NO_INDEX", "UV_OFFLINE"], "1"),
            **dict.fromkeys(["RUNNER_TEMP", "HOME"], str(folder)),
            "GITHUB_STEP_SUMMARY": str(folder / "summary"),
            "BASH_ENV": str(folder / "bashrc"),
            "UV_CACHE_DIR": str(folder / "cache"),
        }
        project.write("benchmarks/test_it.py", BENCHMARK)

    def require(self, requirement, *, uv=False):
        if uv:
            self.project.write("pyproject.toml", PYPROJECT.format(requirement))
            lock = [UV, "lock", "--no-index", "--python", sys.executable]
            subprocess.run(
                lock, cwd=self.project.path, env=self.environment, check=True, timeout=60
            )
        else:
            self.project.write("requirements.txt", requirement)
        self.project.commit()

    def check(self, against="HEAD~", *, hidden="torchrec|fbgemm_gpu", owner=None, **inputs):
        """Returns whether the job passed. The doctor only notes that it was called."""
        checkout, log = self.folder / "shop", self.folder / "doctor"
        shutil.rmtree(checkout, ignore_errors=True)
        self.project.git("branch", "-f", "target", against)
        self.project.git("clone", "-q", "--depth=1", self.project.path.as_uri(), checkout)
        if owner:
            subprocess.run(["chown", "-R", owner, checkout], check=True, timeout=60)
        log.write_text("")
        (self.folder / "bashrc").write_text(NO_DOCTOR.format(log=log, hidden=hidden))
        inputs = {"args": "benchmarks/ --recbench-cpus 1 -p recbench", **inputs}
        self.context = {"github.base_ref": "target"}
        return run_action(
            checkout, self.environment, {"python-version": "", **inputs}, self.context
        )

    @property
    def doctor(self):
        return (self.folder / "doctor").read_text().splitlines()

    @property
    def results(self):
        path = Path(self.context["steps.start.outputs.out"], "results.json")
        return json.loads(path.read_text())["benchmarks"]


@pytest.fixture
def runner(project, tmp_path_factory, wheels):
    return Runner(project, tmp_path_factory.mktemp("runner"), wheels)


@pytest.mark.parametrize("uv", [False, True], ids=["pip", "uv"])
def test_a_slower_library_fails_and_then_a_harmless_upgrade_passes(runner, uv):
    if uv and not UV:
        pytest.skip("uv is not installed")
    command = "uv run python" if uv else "python"
    runner.project.write("train.py", LOOP)
    runner.project.write(
        "benchmarks/bench_it.yaml", f"command: {command} train.py\ncwd: ..\nbudget: 4"
    )
    runner.require("speedy==1.0", uv=uv)
    runner.require("speedy==2.0", uv=uv)
    assert not runner.check()
    changes = [one["metrics"]["step_time"]["change"] for one in runner.results]
    assert changes == pytest.approx([2, 2], rel=0.25)

    runner.require("speedy==1.1", uv=uv)
    assert runner.check(against="HEAD~2")
    assert [len(one["timing"]["runs"]) > 0 for one in runner.results] == [True, True]
    assert runner.doctor == []
    assert subprocess.run([sys.executable, "-c", "import speedy"], timeout=60).returncode == 1


def test_an_edit_that_changes_no_package_times_nothing_under_any_name(runner):
    runner.require("speedy==1.0")
    runner.require("speedy==1.0  # pinned")
    assert runner.check(name="linux/cpu: 1")
    assert [bool(one["not_timed"]) for one in runner.results] == [True]
    assert runner.context["steps.start.outputs.artifact"] == "recbench-linux-cpu- 1"


def test_a_base_that_cannot_be_installed_must_be_allowed(runner, capfd):
    runner.require("speedy==0.0")
    runner.require("speedy==1.0")
    assert not runner.check()
    assert "::error::The base's dependencies" in capfd.readouterr().out
    runner.project.git("commit", "--amend", "-qm", "Mend it", "-m", "Recbench-Allow: *")
    assert runner.check()


def test_a_python_that_was_set_up_shows_nothing_of_earlier_jobs(runner, capfd):
    runner.project.commit()
    inputs = {"python-version": "3.11", "install": "python -c 'import pytest_recbench'"}
    assert not runner.check(against="HEAD", **inputs)
    assert "No module named 'pytest_recbench'" in capfd.readouterr().err


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a checkout away")
def test_a_checkout_of_another_user_is_paired(runner):
    runner.require("speedy==1.0")
    runner.project.write("benchmarks/test_it.py", BENCHMARK + "# edited")
    runner.project.commit()
    assert runner.check(owner="1001")
    assert [one["verdict"] for one in runner.results] == ["unchanged"]


@pytest.mark.parametrize(
    ("source", "hidden", "devices", "calls"),
    [
        (
            "def test_it(train_step): ...",
            "torchrec|fbgemm_gpu",
            "--recbench-cpus 1",
            ["doctor --fix --build cpu"],
        ),
        (
            "def test_it():\n    import torchrec",
            "torchrec|fbgemm_gpu",
            "--gpus 8",
            ["doctor --fix"],
        ),
        ("", "nothing", "--gpus 64 --recbench-simulate h100", ["doctor --fix --build cpu"]),
        (
            "",
            "torch",
            "--recbench-cpus 1",
            ["https://download.pytorch.org/whl/cpu", "doctor --fix --build cpu"],
        ),
    ],
    ids=["built-in", "imported", "installed", "no torch"],
)
def test_the_doctor_is_called_for_torchrec_or_a_missing_torch(
    runner, source, hidden, devices, calls
):
    runner.project.write("benchmarks/test_it.py", source)
    runner.project.commit()
    runner.check(against="HEAD", hidden=hidden, args=f"benchmarks/ {devices} -p recbench")
    assert runner.doctor == calls
