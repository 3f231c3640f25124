"""Run the studies of docs/validation.md, and write their tables into that page.

    python scripts/validate.py                   # 2.5 hours, on an otherwise idle machine
    python scripts/validate.py suite overhead    # only these

Each study is a script that prints Markdown. Its table is written as soon as it ends, with the
command and the commit.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path

from reference import BLOCK

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/validation.md"
TIMEOUT = 3 * 3600
STUDIES = {
    "suite": "suite.py",
    "overhead": "overhead.py",
    "commands": "commands.py",
    "corpus": "corpus.py stored --brief --output scores/stored",
    "paired": "corpus.py paired -k 'not second and not reported' --brief --output scores/paired",
    "errors": "study.py --scale 0.3",
    "fidelity": "fidelity.py",
    "faults": "faults.py",
}


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True, timeout=60).strip()


def measure(command, commit):
    """Return what the study prints, with a caption."""
    start, command = time.monotonic(), f"scripts/{command}"
    arguments = [sys.executable, *shlex.split(command)]
    done = subprocess.run(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=TIMEOUT)
    minutes = max(1, round((time.monotonic() - start) / 60))
    status = f" It ended with status {done.returncode}." if done.returncode else ""
    caption = f"`python {command}` took {minutes} min at commit {commit}.{status}"
    return f"{done.stdout.strip()}\n\n{caption}\n"


def write(name, text):
    def replace(found):
        return found[1] + text + found[3] if found[2] == name else found[0]

    PAGE.write_text(BLOCK.sub(replace, PAGE.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    studies = parser.parse_args().studies or list(STUDIES)
    if unknown := set(studies) - STUDIES.keys():
        parser.error(f"unknown studies: {', '.join(sorted(unknown))}")
    if changed := git("status", "--porcelain", "--", ".", ":!*.md"):
        parser.error(f"commit these first, so that the figures belong to a commit:\n{changed}")
    commit = git("rev-parse", "--short=7", "HEAD")
    for name in studies:
        text = measure(STUDIES[name], commit)
        print(text, flush=True)
        write(name, text)


if __name__ == "__main__":
    main()
