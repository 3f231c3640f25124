"""What the recipes must say to work on services that no test can reach."""

import re
import subprocess

import pytest
import yaml
from support.github import ROOT

from pytest_recbench.cli.main import main
from pytest_recbench.stack.fitting import DEFAULT_TORCH
from pytest_recbench.stack.packages import series

RECIPES = ROOT / "docs/examples/ci"
GITHUB = sorted(RECIPES.glob("github-*"))
GITLAB = yaml.safe_load((RECIPES / "gitlab-ci.yml").read_text())
WORKFLOWS = [*GITHUB, ROOT / "action.yml", *ROOT.glob(".github/workflows/*")]
ECHOING = 'python() { echo "$@"; }; recbench() { echo "$@"; }\n'


def commands_of(script, folder, **variables):
    """What a script would have Python and recbench do."""
    environment = {"PATH": "/usr/bin:/bin", "RUNNER_TEMP": str(folder), **variables}
    command = ["bash", "-ec", ECHOING + script]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=60)


@pytest.mark.parametrize("recipe", sorted(RECIPES.iterdir()), ids=lambda path: path.name)
def test_no_recipe_takes_the_project_for_a_package_with_extras(recipe):
    installed = re.findall(r"pip install (.*)", recipe.read_text())
    assert set(installed) <= {"-r requirements.txt"}


@pytest.mark.parametrize(
    ("job", "doctor"), [("counters", "--fix --build cpu"), ("paired", "--fix")]
)
def test_gitlab_gives_up_cuda_only_in_the_job_that_needs_no_gpu(tmp_path, job, doctor):
    script = "\n".join(GITLAB[".recbench"]["before_script"])
    variables = GITLAB[job].get("variables", {})
    assert commands_of(script, tmp_path, **variables).endswith(f"doctor {doctor}\n")


@pytest.mark.parametrize("recipe", GITHUB, ids=lambda path: path.name)
def test_no_pull_request_reaches_a_self_hosted_runner(recipe):
    """A condition in the workflow would not do, since a fork's pull request can edit it."""
    text = recipe.read_text()
    assert not ("pull_request" in text and "self-hosted" in text)


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.name)
def test_no_workflow_needs_what_a_runner_may_lack(path):
    """These releases run on Node 20, and only GitHub's own runners are sure to have `gh`."""
    old = r"checkout@v[1-4]\b|setup-python@v[1-5]\b|upload-artifact@v[1-5]\b|\bgh "
    assert re.findall(old, path.read_text()) == []


def test_a_newer_run_cancels_the_one_that_would_overwrite_its_comment(project):
    main(["init"])
    for path in (project.path / ".github/workflows/benchmarks.yml", GITHUB[-1]):
        concurrency = yaml.safe_load(path.read_text())["concurrency"]
        assert ("${{ github.ref }}" in concurrency["group"], concurrency["cancel-in-progress"]) == (
            True,
            True,
        )


def test_the_action_installs_the_torch_that_the_doctor_would():
    assert f"torch=={series(DEFAULT_TORCH)}.*" in (ROOT / "action.yml").read_text()


def test_the_baselines_pull_request_is_not_opened_with_the_jobs_own_token():
    """That needs a repository setting, and such a pull request starts no checks."""
    workflow = yaml.safe_load((RECIPES / "github-baselines.yml").read_text())
    checkout, *_, propose = workflow["jobs"]["update"]["steps"]
    tokens = {checkout["with"]["token"], propose["with"]["github-token"]}
    assert tokens == {"${{ secrets.BASELINES_TOKEN }}"}


@pytest.mark.parametrize("job", [name for name in GITLAB if not name.startswith(".")])
def test_a_gitlab_job_may_take_more_than_the_default_hour(job):
    while "timeout" not in GITLAB[job]:
        job = GITLAB[job]["extends"]
    assert int(GITLAB[job]["timeout"].removesuffix("h")) > 1


def test_the_slurm_script_gives_its_workers_the_nodes_cpus():
    script = re.search(r"(?s)#SBATCH.*?```", (ROOT / "docs/machines.md").read_text())[0]
    assert "--exclusive" in script
    assert 'srun --cpus-per-task="$SLURM_CPUS_ON_NODE"' in script
