"""A counter that varies from step to step is a sample."""

import pytest

COUNTERS = ["--recbench-cpus=1", "--recbench-gate=counters"]
SOURCE = """
import itertools, os, random, time, pytest, torch
AFTER = {after}

def ragged(recbench, seed, padding=1.0):
    lengths = random.Random(seed)
    recbench(lambda: torch.ones(int(padding * lengths.randint(300, 900)), 8) @ torch.ones(8, 8))

def test_reseeded(recbench): ragged(recbench, AFTER)

def test_padded(recbench): ragged(recbench, 0, 1.15 if AFTER else 1)

def test_padded_and_reseeded(recbench): ragged(recbench, AFTER, 1.15 if AFTER else 1)

def test_logged_by_the_clock(recbench):
    last = [time.monotonic()]
    def step():
        time.sleep(0.001)
        if time.monotonic() > last[0] + 0.02:
            last[0] = time.monotonic() + 0 * torch.ones(1).item()
    recbench(step)

def test_unseeded_branch(recbench):
    chance = random.SystemRandom()
    recbench(lambda: chance.random() < 0.07 and (torch.ones(9, 9) @ torch.ones(9, 9)).sum().item())

def test_short_loop(recbench):
    lengths, optimizer = random.Random(AFTER), torch.optim.SGD([torch.ones(1)])
    def loop():
        for _ in range(80):
            torch.ones(lengths.randint(300, 900))
            optimizer.step()
    recbench.loop(loop)

class Rows(torch.utils.data.Dataset):
    kept = []
    def __len__(self): return 10**6
    def __getitem__(self, index):
        self.kept[len(self.kept) * AFTER:] = [os.urandom(100_000)]
        return index

def test_worker(recbench):
    batches = iter(torch.utils.data.DataLoader(Rows(), num_workers=1))
    recbench(lambda: next(batches))
"""


@pytest.fixture(scope="module")
def changed(new_project):
    project = new_project()
    project.write("test_it.py", SOURCE.format(after=False))
    assert project.run(*COUNTERS, "--recbench-update").status == 0
    project.write("test_it.py", SOURCE.format(after=True))
    return project.run(*COUNTERS)


@pytest.mark.parametrize(
    "test", ["reseeded", "logged_by_the_clock", "unseeded_branch", "short_loop"]
)
def test_chance_fails_nothing(changed, test):
    assert changed.outcomes[f"test_{test}"] == "passed"


@pytest.mark.parametrize("test", ["padded", "padded_and_reseeded"])
def test_padding_fails_with_its_interval(changed, test):
    changed.assert_ending(f"test_{test}", "failure", "regressed: flops")
    low, high = changed.results[f"test_{test}"]["metrics"]["flops"]["interval"]
    assert 0.01 < low < high < 0.3


def test_memory_that_grows_in_a_worker_fails(changed):
    changed.assert_ending("test_worker", "failure", "regressed: child_retained_bytes")
