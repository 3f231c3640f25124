"""Changes that the counter gate must fail at the line marked for them, and harmless ones."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
from switch import CHANGED

NAMES = [f"feature{number}" for number in range(400)]


def work():
    x, weight = torch.ones(64, 64), torch.ones(64, 64, requires_grad=True)

    def forward():
        hidden = x
        for _ in range(30):
            hidden = hidden @ weight / 64
        return hidden

    return forward


def test_full_collection(recbench):
    recbench(lambda: CHANGED and gc.collect())  # full_collection


def test_chained_graph(recbench):
    forward, totals = work(), {"loss": 0.0}

    def step():
        loss = forward().sum()
        totals["loss"] += loss if CHANGED else loss.detach()  # chained_graph

    recbench(step)


def test_growing_list(recbench):
    history = []

    def step():
        text = "x" * (20_000 + len(history))
        if CHANGED:
            history.append(text)  # growing_list

    recbench(step)


def test_kept_batches(recbench):
    forward, batches = work(), []

    def step():
        batch = torch.ones(64, 64, 8)
        loss = (forward() * batch.sum()).sum()
        loss.backward()
        if CHANGED:
            batches.append(batch)  # kept_batches
        return lambda: loss.mean().item()

    reads = [int]
    recbench(lambda: (reads.pop()(), reads.append(step())))


def test_backward(recbench):
    table, ids = torch.nn.Embedding(50_000, 8, sparse=not CHANGED), torch.arange(4)

    def step():
        rows = table(ids)  # backward
        rows.sum().backward()
        table.zero_grad()

    recbench(step)


def test_longer_input(recbench):
    table, ids = torch.nn.Embedding(9, 512), torch.zeros(32, 64 if CHANGED else 16, dtype=int)
    recbench(lambda: table(ids))  # longer_input


def test_cycle(recbench):
    def step():
        state = {"hidden": torch.ones(2**16)}  # cycle
        state["owner"] = state if CHANGED else None

    recbench(step)


def test_lookups(recbench):
    order = [0] * len(NAMES)
    recbench(lambda: [NAMES.index(name) for name in NAMES] if CHANGED else order)  # lookups


@pytest.mark.parametrize("read", ["mask", "unique", "repeat_interleave", "cpu"])
def test_hidden_read(recbench, read):
    x, forward = torch.arange(4), work()

    def step():
        forward()
        x.sum().item()
        if CHANGED and read == "mask":
            x[x > 1]  # hidden_read[mask]
        if CHANGED and read == "unique":
            x.unique()  # hidden_read[unique]
        if CHANGED and read == "repeat_interleave":
            x.repeat_interleave(x)  # hidden_read[repeat_interleave]
        if CHANGED and read == "cpu":
            x.cpu()  # hidden_read[cpu]

    recbench(step)


def test_lesser_rank(recbench):
    x = torch.ones(1)

    def step():
        if recbench.rank == 0:
            x.item(), x.item()
        elif CHANGED:
            float(x)  # lesser_rank

    recbench(step)


def test_every_third_step(recbench):
    x, number = torch.ones(1), itertools.count()

    def step():
        dist.all_reduce(x)
        if next(number) % 3 == 0 and CHANGED:
            dist.barrier()  # every_third_step

    recbench(step)


def test_varying_batches(recbench):
    lengths = torch.Generator().manual_seed(0)

    def step():
        batch = torch.ones(int(torch.randint(100, 900, (), generator=lengths)))
        return batch.clone() if CHANGED else batch  # varying_batches

    recbench(step)


def test_deep_model(recbench):
    layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(200)))

    def step():
        loss = layers(torch.ones(4)).sum()
        return loss.item() if CHANGED else loss  # deep_model

    recbench(step)


def test_wrapped(recbench):
    step = torch.ones(1).item

    def reading_twice():
        return step() + step()  # wrapped

    recbench(reading_twice if CHANGED else step)


def test_harmless_views(recbench):
    x = torch.ones(4, 4)
    recbench(lambda: (x.t().detach().unsqueeze(0)[0] if CHANGED else x) + 1)


def test_harmless_helper(recbench):
    forward = work()

    def helper():
        return forward()

    recbench(helper if CHANGED else forward)


def test_harmless_move_before_a_read(recbench):
    x = torch.ones(1)
    recbench(lambda: x.detach().cpu().item() if CHANGED else x.item())


def test_harmless_size_hint(recbench):
    x, forward = torch.arange(4), work()
    recbench(lambda: (forward(), CHANGED and x.repeat_interleave(x, output_size=6)))


def test_harmless_swap_of_ranks(recbench):
    x = torch.ones(1)
    recbench(lambda: recbench.rank == CHANGED and x.item())


def test_recompile(recbench):
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            if CHANGED:
                self.calls += 1  # recompile
            return x + 1

    model = torch.compile(Counting(), backend="eager")
    recbench(lambda: model(torch.ones(1)))
