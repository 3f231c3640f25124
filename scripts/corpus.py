"""Score the gate on the regression corpus, against a plain loop.

    python scripts/corpus.py                                 # every mode; needs an idle machine
    python scripts/corpus.py plain paired -k loader --output scores
    python scripts/corpus.py --score scores                  # runs nothing

corpus/README.md explains the modes and the score.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from scoring import runs, score
from scoring.cases import collect, into_runs


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("modes", nargs="*", metavar="MODE", help=", ".join(runs.MODES))
    parser.add_argument("-k", default="", metavar="EXPR", help="select cases, as pytest does")
    parser.add_argument("--seconds", type=float, default=3, help="the plain loop's length, a side")
    parser.add_argument("--rounds", type=int, default=5, help="the plain loop's launches, a side")
    parser.add_argument("--output", type=Path, metavar="DIR", help="add the raw results to DIR")
    parser.add_argument("--score", type=Path, metavar="DIR", help="only print the score of DIR")
    parser.add_argument("--brief", action="store_true", help="print the totals and the mistakes")
    parser.add_argument("--record", type=Path, metavar="FILE", help="keep the runs' step times")
    args = parser.parse_args()
    if unknown := set(args.modes) - set(runs.MODES):
        parser.error(f"unknown modes: {', '.join(sorted(unknown))}")
    if args.score and (args.modes or args.k or args.output):
        parser.error("--score runs nothing, so it takes no modes, -k or --output")
    return args


def main():
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as spare:
        output = (args.score or args.output or Path(spare)).resolve()
        selected = [] if args.score else collect(args.k)
        for mode in args.modes or runs.MODES:
            for cases in into_runs(selected, share=mode != "plain"):
                print(f"{mode}: {', '.join(case.name for case in cases)}", file=sys.stderr)
                runs.run(mode, cases, output, args.seconds, args.rounds)
        if not (latest := runs.read(output)):
            sys.exit(f"{output} holds no results")
    print(score.render(latest, brief=args.brief))
    if args.record:
        args.record.write_text("".join(runs.step_times(latest)))
    if any(outcome is None for ran in latest.values() for _, outcome in ran.values()):
        sys.exit("Some cases broke. The terminal output that --output keeps says why.")


if __name__ == "__main__":
    main()
