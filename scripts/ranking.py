"""Rank two identical DLRM steps and one that is 10% slower, and count the right rankings.

    python scripts/ranking.py              # 20 trials; needs an otherwise idle machine
    python scripts/ranking.py --trials 5

A ranking is right if the identical two share the first place, and the slower one is third.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from study import TRIALS_PER_RUN, Project

RIGHT = {"one": 1, "two": 1, "slower": 3}


def run_trials(project, trials):
    report = project.folder / "report.json"
    report.unlink(missing_ok=True)
    options = ["--recbench-cpus=2", f"--recbench-json={report}"]
    output = project.pytest("test_variants.py", *options, trials=trials)
    rankings = json.loads(report.read_text())["versus"] if report.exists() else []
    if len(rankings) != trials:
        sys.exit(f"a run lost trials:\n{output}")
    return rankings


def by_variant(ranking, field):
    return {one["id"].rpartition("-")[2][:-1]: one[field] for one in ranking["ranking"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20)
    trials, rankings = parser.parse_args().trials, []
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), "work")
        project.plant(0.1)
        while len(rankings) < trials:
            rankings += run_trials(project, min(TRIALS_PER_RUN, trials - len(rankings)))
    wrong = [ranking for ranking in rankings if by_variant(ranking, "place") != RIGHT]
    for ranking in wrong:
        print("wrong:", by_variant(ranking, "place"), by_variant(ranking, "change"))
    change = statistics.median(by_variant(ranking, "change")["slower"] for ranking in rankings)
    launches = statistics.median(ranking["launches"] for ranking in rankings)
    print(
        f"{trials - len(wrong)} of {trials} right; {(time.monotonic() - start) / trials:.0f} s each"
    )
    print(f"medians: the slower one read {change:+.1%}, after {launches:g} launches of each")


if __name__ == "__main__":
    main()
