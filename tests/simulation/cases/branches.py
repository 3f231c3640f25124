"""Steps that look at their loss before the backward pass. Simulated on 4 H100s."""

import collections
import contextlib
import json
import math

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel


def guarded(recbench, skips):
    model = DistributedDataParallel(torch.nn.Linear(8, 8))
    batch = torch.ones(4, 8)

    def step():
        loss = model(batch).sum()
        if not skips(loss):
            loss.backward()

    recbench(step)


def asserting(loss):
    assert loss < 1e4
    assert not loss.item() <= 0


def raising(loss):
    if not math.isfinite(loss.item()) or loss.item() <= 0:
        raise ValueError("diverged")


def logging(loss):
    print(json.dumps(max(loss.item() / 2, 1e-8)), f"{loss.item():.3f}")


def bookkeeping(loss):
    best, seen = min(loss, loss + 1).item(), collections.Counter()
    if loss.item() < best:
        best = loss.item()
    seen.update(loss.repeat(2).long().tolist() + (loss > 0).repeat(2).tolist())


def in_inference_mode(loss):
    with torch.inference_mode():
        return not loss.isfinite().all()


HEALTHY = {
    "isfinite": lambda loss: not torch.isfinite(loss),
    "isnan_or_isinf": lambda loss: torch.isnan(loss).any() or torch.isinf(loss).any(),
    "unequal_to_itself": lambda loss: loss != loss,
    "math": lambda loss: not math.isfinite(loss.item()),
    "below_infinity": lambda loss: not abs(loss.item()) < float("inf"),
    "inference_mode": in_inference_mode,
    "assertion": asserting,
    "raise": raising,
    "log": logging,
    "bookkeeping": bookkeeping,
}


@pytest.mark.parametrize("check", HEALTHY)
def test_healthy(recbench, check):
    guarded(recbench, HEALTHY[check])


def on_a_tensor(loss):
    return bool(loss < 1e-3)


def on_a_number(loss):
    mean = loss.item() / 4
    return mean < 1e-3


def on_a_list(loss):
    return not loss.reshape(1).tolist()[0]


def swallowed(loss):
    with contextlib.suppress(Exception):
        return bool(loss > 10)


@pytest.mark.parametrize("skips", [on_a_tensor, on_a_number, on_a_list, swallowed])
def test_unknown(recbench, skips):
    guarded(recbench, skips)


def test_first_step_of_a_loop(recbench):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        for _ in range(100):
            with contextlib.suppress(Exception):
                if model(torch.ones(8)).sum().item() != 0:
                    optimizer.step()

    recbench.loop(train)


def test_scaler(recbench):
    model, scaler = torch.nn.Linear(8, 8), torch.amp.GradScaler("cpu")
    optimizer, updates = torch.optim.SGD(model.parameters(), 0.1), []
    optimizer.register_step_post_hook(lambda *_: updates.append(1))

    def step():
        scaler.scale(model(torch.ones(4, 8)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    recbench(step)
    assert updates


def test_after_the_steps(recbench):
    losses, x = [], torch.ones(2, 2)
    recbench(lambda: losses.append((x @ x).sum().item()))
    print("worse" if losses[-1] > losses[0] else "no worse")
