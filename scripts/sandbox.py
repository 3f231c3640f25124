"""What the protection of files adds to a step, and to the start of a group.

    python scripts/sandbox.py

One process takes the same step in turns, inside and outside the protection.
"""

import os
import statistics
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_recbench.sandbox import linux
from pytest_recbench.sandbox.rules import KERNEL, ROOT, PathRules
from pytest_recbench.sandbox.view import View

TURNS = 300
FILES = 64


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(name, inside, outside):
    pairs = [(inside(), outside()) for _ in range(TURNS)]
    change = statistics.median(ours / plain - 1 for ours, plain in pairs)
    added = statistics.median(ours - plain for ours, plain in pairs)
    plain = statistics.median(plain for _, plain in pairs)
    print(f"{name}: {1e3 * plain:.2f} ms, {change:+.1%}, {1e6 * added:+.0f} µs", flush=True)


def main(folder):
    rules = PathRules(private=[ROOT, folder], real={path: path for path in KERNEL})
    starts = [seconds(lambda: View(folder / "view", rules).close()) for _ in range(9)]
    print(f"mounting and removing a view: {1e3 * statistics.median(starts):.0f} ms", flush=True)
    view = View(folder / "view", rules)
    if child := os.fork():
        os.waitpid(child, 0)
        view.close()
        return
    try:
        view.join()
        measure(view, folder)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def measure(view, folder):
    import torch  # It starts threads, which `join` allows only afterwards.

    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(256, 256)
    samples = [folder / f"sample{number}" for number in range(FILES)]
    for path in samples:
        path.write_bytes(bytes(4096))

    def train():
        model(batch).mean().backward()
        optimizer.step()

    def read():
        return [path.read_bytes() for path in samples]

    def in_view(step):
        view.enter(folder)
        try:
            return seconds(step)
        finally:
            view.leave(folder)

    confined = ThreadPoolExecutor(1, initializer=linux.restrict_writes, initargs=[KERNEL])
    with confined, ThreadPoolExecutor(1) as free:
        for name, step in (("a training step", train), (f"reading {FILES} files", read)):
            compare(f"overlays, {name}", lambda s=step: in_view(s), lambda s=step: seconds(s))
            compare(
                f"Landlock, {name}",
                lambda s=step: confined.submit(seconds, s).result(),
                lambda s=step: free.submit(seconds, s).result(),
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name).resolve())
