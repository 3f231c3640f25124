"""A planted secret is in no output of any mode."""

import gzip
import json
import sys

import pytest
from support.records import PLATFORM, entry

from pytest_recbench.records.store import BaselineStore

SECRETS = {
    "password": "pw-6c1f0e77",
    "variable": "plainlynamedvariable",
    "argument": "9f2c4e6a8b0d1f3e5a7c",
    "overridden": "77aa88bb99cc00dd11ee",
    "in python": "0a1b2c3d4e5f6a7b8c9d",
    "positional": "swordfish",
    "local": "opensesame",
    "loaded": "fromdotenv",
}
OUTPUTS = [
    *("--recbench-html=out/page.html", "--recbench-markdown=out/comment.md", "--debug=debug.log"),
    *("--recbench-csv=out/rows.csv", "--recbench-history=out/history", "--recbench-cpus=1", "-rA"),
]
SCRIPT = """
import os, sys, torch
from pytest_recbench import tick
os.environ["WANDB_API_KEY"] = "from" + "dotenv"
print(sys.argv[2], os.environ["DB_URL"], {fails} and os.environ["WANDB_API_KEY"])
def connect(url, other, phrase):
    raise ConnectionError(f"cannot reach {{url}} as {{other}}")
if {fails}:
    connect(os.environ["DB_URL"], os.environ["CUSTOMER"], "open" + "sesame")
while True:
    torch.ones(1)
    tick()
"""
TESTS = f"""
import os, pytest

@pytest.mark.parametrize("url", [os.environ["DB_URL"]])
def test_in_python(recbench, url):
    key = "{SECRETS["in python"]}"
    recbench.script("train.py", "--api-key", key, workload={{"api_key": key}})

def test_asserting(recbench):
    recbench(int)
    phrase = "open" + "sesame"
    assert phrase == "" or not {{}}
"""


@pytest.fixture
def planted(project, monkeypatch):
    project.warm_servers = None
    monkeypatch.setenv("DB_URL", f"postgres://me:{SECRETS['password']}@db/clicks")
    monkeypatch.setenv("CUSTOMER", SECRETS["variable"])
    arguments = f"[--wandb-key, {SECRETS['argument']}, {SECRETS['positional']}]"
    project.write("bench_train.yaml", f"script: train.py\nargs: {arguments}\nbudget: 0.3")
    project.write("test_it.py", TESTS)
    project.write("train.py", SCRIPT.format(fails=False))
    return project


def assert_none_leaked(project, *, but=()):
    inputs = {"bench_train.yaml", "test_it.py", "__pycache__", ".git", *but}
    files = [p for p in project.path.rglob("*") if p.is_file() and inputs.isdisjoint(p.parts)]
    for path in files:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert not [kind for kind, secret in SECRETS.items() if secret.encode() in raw], path
    assert {"page.html", "comment.md", "debug.log"} <= {path.name for path in files}


def test_an_update_with_profiles_and_a_check_with_a_new_key(planted):
    captures = ["--recbench-profile=out/profiles", "--recbench-budget=0.3", "-k", "not asserting"]
    assert planted.run(*OUTPUTS, *captures, "--recbench-update").status == 0
    assert_none_leaked(planted)
    rotated = f"--recbench-set=args=[--wandb-key, {SECRETS['overridden']}, other]"
    run = planted.run(*OUTPUTS, "bench_train.yaml", "--recbench-gate=counters", "-s", rotated)
    assert "args ['--wandb-key', '***', '#" in run.text
    assert_none_leaked(planted)


def test_a_script_that_fails_on_either_side(planted):
    planted.write("train.py", SCRIPT.format(fails=True))
    planted.commit()
    run = planted.run(*OUTPUTS, "--recbench-gate=counters")
    run.assert_ending("script", "failure", "cannot reach $DB_URL as $CUSTOMER")
    assert_none_leaked(planted)
    planted.write("train.py", SCRIPT.format(fails=False))
    planted.run(*OUTPUTS, "--recbench-gate=counters", "--recbench-against=HEAD")
    assert "ConnectionError" in planted.read("out/comment.md")
    assert_none_leaked(planted)


def test_a_command_that_loads_a_credential_and_fails(planted):
    planted.write("train.py", SCRIPT.format(fails=True))
    planted.write("bench_train.yaml", "command: python train.py --epochs 3")
    run = planted.run(*OUTPUTS, "bench_train.yaml", "--recbench-gate=counters")
    assert "3 postgres://me:***@db/clicks ***" in run.text
    assert SECRETS["loaded"] not in run.text + planted.read("junit.xml")


def test_locals_and_asserted_values_reach_the_terminal_alone(planted):
    planted.write("test_it.py", TESTS.replace(" or not {}", ""))
    options = [one for one in OUTPUTS if "debug" not in one]
    run = planted.run(*options, "--recbench-gate=counters", "-k", "asserting", "--showlocals")
    assert "phrase     = 'opensesame'" in run.text
    assert "AssertionError" in run.report["no_result"]["test_it.py::test_asserting"]
    planted.write("debug.log", "")
    assert_none_leaked(planted, but=["stdout", "junit.xml"])


def test_an_old_baseline_opens_and_loses_its_secret_at_the_next_update(project):
    key, store = SECRETS["argument"], BaselineStore(project.path / "baselines")
    old_id, new_id = (f"bench_a.yaml::script[args:--key+{word}]" for word in (key, "***"))
    for kind, readings in (("counters", {"ops": 3}), ("timings", {"step_time": 0.5})):
        store.revise(kind, PLATFORM, {old_id: lambda _, readings=readings: entry(**readings)})
        data = json.loads(store.path(kind, PLATFORM).read_text())
        data["benchmarks"][old_id]["settings"] = {"args": ["--key", key]}
        data["benchmarks"][old_id]["instruments"] = data["format"] = 2
        store.path(kind, PLATFORM).write_text(json.dumps(data))
    shown = project.execute(sys.executable, "-m", "pytest_recbench", "show", "baselines")
    assert (shown[0], key in shown[1]) == (0, False)

    store.revise("counters", PLATFORM, {new_id: lambda old: old})
    assert key not in "".join(project.baselines().values())
    entries = [file.benchmarks[new_id] for file in store.load().values()]
    assert [one.value for found in entries for one in found.metrics.values()] == [3, 0.5]
