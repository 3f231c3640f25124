"""Count the gate's failures when ragged batches get another seed, or are padded by 15%.

python scripts/reseeding.py                             # a paired run; needs an idle machine
python scripts/reseeding.py --recbench-gate=counters    # any of pytest's options
"""

import collections
import json
import sys

from scratch import scratch_project

TESTS = """
import random, pytest, torch
from switch import CHANGED

def train(recbench, seed, padding):
    lengths = random.Random(seed)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    events = torch.randn(2000, 256)

    def step():
        optimizer.zero_grad()
        model(events[: round(padding * lengths.randint(500, 1500))]).mean().backward()
        optimizer.step()

    recbench(step)

@pytest.mark.parametrize("seed", range(50))
def test_reseeded(recbench, seed):
    train(recbench, seed + 100 * CHANGED, 1)

@pytest.mark.parametrize("seed", range(5))
def test_padded(recbench, seed):
    train(recbench, seed, 1.15 if CHANGED else 1)
"""

with scratch_project(TESTS) as project:
    (project.path / "switch.py").write_text("CHANGED = False\n")
    project.commit("Start")
    (project.path / "switch.py").write_text("CHANGED = True\n")
    options = ["--recbench-cpus=1", "--recbench-against=HEAD", "--recbench-json=report.json"]
    output = project.run(*options, *sys.argv[1:], check=False, PYTEST_DISABLE_PLUGIN_AUTOLOAD="")
    if not (report := project.path / "report.json").exists():
        sys.exit(output)
    outcomes = collections.Counter(
        (result["id"].partition("::")[2].partition("[")[0], result["outcome"], result["verdict"])
        for result in json.loads(report.read_text())["benchmarks"]
    )
for outcome, count in sorted(outcomes.items()):
    print(count, *outcome)
