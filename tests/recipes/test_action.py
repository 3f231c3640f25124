"""A repository's life under the GitHub Action, with a local origin and a mock of the API."""

import re
import shutil
import subprocess

import pytest
import yaml
from support.github import ROOT, Api, run_action

from pytest_recbench.cli.main import main

BENCHMARK = "benchmarks/test_training_step.py"
OTHER = "def test_other(recbench): recbench(int)\n"
WARM_PYTHON = """
python() {{
  if [ "$3" = --fixtures-per-test ]; then return
  elif [ "$2" = pytest ]; then {pytest} "${{@:3}}"
  elif [ "$3" != doctor ]; then command python "$@"
  fi
}}
"""


class Repository:
    """The project is the origin. Each check runs in a shallow clone of the merge, as on GitHub."""

    def __init__(self, project, api, runners):
        self.project, self.api, self.runners = project, api, runners
        self.pull_request = 0
        project.commit()
        project.git("branch", "-M", "main")

    def open_pull_request(self):
        self.pull_request += 1
        self.project.git("switch", "-qc", f"change{self.pull_request}", "main")

    def edit(self, old, new):
        self.project.write(BENCHMARK, self.project.read(BENCHMARK).replace(old, new))
        self.project.commit()

    def allow(self, comment):
        trailers = "\n".join(re.findall("Recbench-Allow: .*", comment))
        self.project.git("commit", "-q", "--allow-empty", "-m", "It is intended", "-m", trailers)

    def merge(self):
        self.project.git("switch", "-q", "main")
        self.project.git("merge", "-q", "--no-ff", f"change{self.pull_request}")

    def check(self, *, cold=False, **inputs):
        """Returns whether the job passed, and the pull request's one comment.

        Unless it is `cold`, it has a warm pytest and no doctor, who always finds the same.
        """
        git, runner = self.project.git, self.runners.mktemp("runner")
        git("switch", "-qC", "merged", "main")
        git("merge", "-q", "--no-ff", f"change{self.pull_request}")
        git("clone", "-q", "--depth=1", self.project.path.as_uri(), runner / "shop")
        git("switch", "-q", f"change{self.pull_request}")
        variables = {"RUNNER_TEMP": str(runner), "GITHUB_STEP_SUMMARY": str(runner / "summary")}
        if not cold:
            warm = WARM_PYTHON.format(pytest=self.project.warm_servers.shell_command)
            (runner / "bashrc").write_text(warm)
            variables["BASH_ENV"] = str(runner / "bashrc")
        passed = run_action(
            runner / "shop",
            self.project.environment | self.api.variables | variables,
            {"args": "benchmarks/ --recbench-cpus 1 --recbench-gate 'counters' -p recbench"}
            | {"python-version": ""}
            | inputs,
            {
                "github.base_ref": "main",
                "github.token": "token",
                "github.event.pull_request.number": str(self.pull_request),
            },
        )
        (comment,) = self.api.bodies(self.pull_request)
        assert comment.endswith((runner / "summary").read_text())
        assert inputs or (runner / "recbench-benchmarks/report.html").exists()
        return passed, comment


def test_the_life_of_a_repository(project, tmp_path_factory, capfd):
    project.environment = dict(project.environment)
    with Api() as api:
        repository = Repository(project, api, tmp_path_factory)

        repository.open_pull_request()
        main(["init"])
        project.write("benchmarks/test_other.py", OTHER)
        project.commit()
        passed, comment = repository.check(cold=True)
        assert (passed, "recbench: 2 new" in comment) == (True, True)
        repository.merge()

        repository.open_pull_request()
        repository.edit("features", "inputs")
        passed, comment = repository.check()
        assert (passed, "recbench: 2 unchanged" in comment) == (True, True)

        repository.edit("512", "1024")
        passed, comment = repository.check()
        assert (passed, "regressed: flops" in comment) == (False, True)
        assert f"\n::error file={BENCHMARK},line=" in "\n" + capfd.readouterr().out

        repository.allow(comment)
        passed, comment = repository.check()
        commit = project.git("rev-parse", "--short=12", "HEAD").strip()
        assert (passed, f"flops allowed by commit {commit}" in comment) == (True, True)
        repository.merge()

        # The allowance has been spent, so the same rise fails the next change.
        repository.open_pull_request()
        repository.edit("1024", "2000")
        passed, comment = repository.check()
        assert (passed, "allowed by" in comment) == (False, False)

        repository.open_pull_request()
        (project.path / BENCHMARK).unlink()
        project.commit()
        passed, comment = repository.check()
        assert (passed, f"not checked: {BENCHMARK}::test_training_step" in comment) == (False, True)

        repository.allow(comment)
        passed, comment = repository.check()
        assert (passed, "1 unchanged; 1 not checked (allowed)" in comment) == (True, True)


def test_the_last_benchmark_can_be_removed_with_its_folder(project, tmp_path_factory):
    project.write("benchmarks/test_other.py", OTHER)
    with Api() as api:
        repository = Repository(project, api, tmp_path_factory)
        repository.open_pull_request()
        project.git("rm", "-qr", "benchmarks")
        repository.allow("Recbench-Allow: test_other")
        passed, comment = repository.check()
    assert (passed, "1 not checked (allowed)" in comment) == (True, True)


def test_a_failed_install_replaces_the_green_comment(project, tmp_path_factory):
    with Api() as api:
        repository = Repository(project, api, tmp_path_factory)
        repository.open_pull_request()
        api.add(1, "<!-- recbench:benchmarks -->\n2 unchanged")
        passed, comment = repository.check(install="exit 1")
    assert (passed, "failed before it had any result" in comment) == (False, True)


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflows_and_the_action_pass_actionlint(project):
    project.commit()
    main(["init"])
    workflows = project.path / ".github/workflows"
    for file in [*ROOT.glob("docs/examples/ci/github-*"), *ROOT.glob(".github/workflows/*")]:
        shutil.copy(file, workflows)
    project.write(".github/actionlint.yaml", "self-hosted-runner: {labels: [gpu]}")
    # It reads no action's steps, so they are shown to it as a workflow's.
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": action["runs"]["steps"]}
    workflow = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
    (workflows / "action.yml").write_text(yaml.safe_dump(workflow))
    done = subprocess.run(["actionlint"], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
