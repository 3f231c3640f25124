"""Time an update of benchmarks/ at an older commit, and then in the working tree.

    python scripts/update_time.py 8628008    # needs an otherwise idle machine

Each side runs its own plugin on its own benchmarks, and writes its baselines to an empty folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIMEOUT = 7200


def update(tree):
    with tempfile.TemporaryDirectory() as baselines:
        options = ["--recbench-cpus=2", "--recbench-update", f"--recbench-baselines={baselines}"]
        start = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "recbench", "benchmarks/", *options],
            cwd=tree,
            env={**os.environ, "PYTHONPATH": str(tree), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        seconds = time.monotonic() - start
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    *lines, last = done.stdout.splitlines()
    print(*(line for line in lines if line.startswith("time in ")), last, sep="\n", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commit")
    commit = parser.parse_args().commit
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before = update(Path(folder))
    now = update(ROOT)
    print(f"{before:.0f} s at {commit}, and {now:.0f} s now: {now / before:.0%}")


if __name__ == "__main__":
    main()
