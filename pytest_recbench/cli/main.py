"""The `recbench` command: its arguments and its exit status.

That is 0 for success, 1 for a finding and 2 for bad input. A crash exits with 3, so that no script
takes it for a regression.
"""

import argparse
import gc
import io
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from pytest_recbench.cli import (
    accept,
    bisect,
    calibrate,
    comment,
    compare,
    doctor,
    history,
    init,
    report,
    selftest,
    show,
    worker,
)
from pytest_recbench.cli.sources import project_baselines
from pytest_recbench.errors import RecbenchError
from pytest_recbench.option_types import count, path, seconds
from pytest_recbench.report.outputs import FORMS
from pytest_recbench.report.wording import printable
from pytest_recbench.settings.configs import config_schema
from pytest_recbench.version import __version__

_SOURCE = "a report, a baseline file or a baseline folder"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recbench", description="Set up benchmarks, and work with results."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    sub = commands.add_parser("init", help="write a first benchmark, a workflow and ini lines")
    sub.add_argument("command", nargs="*", metavar="-- COMMAND", help="what you type to train")
    sub.set_defaults(run=lambda args: init.run(Path.cwd(), args.command))

    sub = commands.add_parser("doctor", help="check that torch, FBGEMM and TorchRec fit")
    sub.add_argument("--fix", action="store_true", help="run the commands that fix them")
    sub.add_argument("--build", help="cpu, cuda, or one such as cu126; by default, what fits here")
    sub.set_defaults(run=lambda args: doctor.run(fix=args.fix, build=args.build))

    sub = commands.add_parser("selftest", help="check known answers on this machine's devices")
    devices = sub.add_mutually_exclusive_group()
    devices.add_argument("--gpus", metavar="N", type=count, help="default: all that are visible")
    devices.add_argument(
        "--recbench-cpus", dest="cpus", metavar="N", type=count, help="use N CPU ranks"
    )
    sub.add_argument("--json", metavar="PATH", type=path, help="write all that it saw")
    sub.set_defaults(run=lambda args: selftest.run(args.gpus, args.cpus, args.json))

    sub = commands.add_parser("show", help="print stored results or baselines")
    sub.add_argument("path", nargs="?", type=path, help=_SOURCE)
    sub.set_defaults(run=lambda args: show.run(args.path or project_baselines()))

    sub = commands.add_parser("compare", help="judge B against A; exits with 1 on a regression")
    sub.add_argument("a", metavar="A", type=path, help=_SOURCE)
    sub.add_argument("b", metavar="B", type=path, help=_SOURCE)
    sub.add_argument("--tolerance", metavar="PERCENT", help="the slowdown to allow in time")
    sub.add_argument(
        "--recbench-allow",
        dest="allow",
        action="append",
        default=[],
        metavar="TEXT",
        help="as in pytest",
    )
    sub.set_defaults(run=lambda args: compare.run(args.a, args.b, args.tolerance, args.allow))

    sub = commands.add_parser("accept", help="write baselines from a run's JSON report")
    sub.add_argument("report", type=path, help="a file written by --recbench-json")
    sub.add_argument("-k", metavar="EXPR", help="select benchmarks by id, as pytest's -k does")
    sub.add_argument("--test", action="append", default=[], metavar="ID", help="only this one")
    sub.add_argument("--baselines", metavar="DIR", type=path, help="default: the project's")
    sub.set_defaults(run=lambda args: accept.run(args.report, args.k, args.test, args.baselines))

    sub = commands.add_parser("comment", help="in GitHub Actions: keep a comment up to date")
    sub.add_argument("markdown", type=path, help="a file written by --recbench-markdown")
    sub.add_argument("--pull-request", type=int, required=True, metavar="N")
    sub.add_argument("--name", default="benchmarks", help="tells several jobs' comments apart")
    sub.set_defaults(run=lambda args: comment.run(args.markdown, args.pull_request, args.name))

    sub = commands.add_parser("report", help="write a report, or break profiler traces down")
    sub.add_argument("sources", nargs="+", metavar="PATH", type=path, help="a report, or traces")
    for form in FORMS:
        sub.add_argument(f"--{form}", metavar="PATH", type=path, help="where to write it")
    sub.add_argument("--history", metavar="DIR", type=path, help="earlier runs, for the page")
    sub.add_argument("--annotations", action="store_true", help="mark culprits, in GitHub Actions")
    sub.set_defaults(
        run=lambda args: report.run(
            args.sources,
            {f: vars(args)[f] for f in FORMS},
            args.history,
            annotations=args.annotations,
        )
    )

    sub = commands.add_parser("history", help="find jumps and drift in earlier runs")
    sub.add_argument("paths", nargs="+", metavar="PATH", type=path, help="folders or reports")
    sub.add_argument("-k", metavar="EXPR", help="select benchmarks by id, as pytest's -k does")
    sub.add_argument("--metric", metavar="NAME", help="default: those that were gated")
    sub.add_argument("--tolerance", metavar="PERCENT", help="the least change to list; default 2%%")
    sub.set_defaults(run=lambda args: history.run(args.paths, args.k, args.metric, args.tolerance))

    sub = commands.add_parser(
        "bisect",
        help="find the commit that made a benchmark slower",
        usage="%(prog)s GOOD BAD [--metric NAME] [pytest's arguments]",
        allow_abbrev=False,
    )
    sub.add_argument("good", metavar="GOOD")
    sub.add_argument("bad", metavar="BAD")
    sub.add_argument("--metric", metavar="NAME", default="step_time", help="default step_time")
    sub.set_defaults(
        run=lambda args: bisect.run(args.good, args.bad, args.metric, args.for_pytest),
        for_pytest=[],
    )

    sub = commands.add_parser("calibrate", help="fit a hardware file to measured benchmarks")
    sub.add_argument(
        "paths", nargs="+", metavar="PATH", type=path, help="real reports, and simulated profiles"
    )
    sub.add_argument("--output", metavar="FILE", type=path, required=True, help="the new file")
    sub.set_defaults(run=lambda args: calibrate.run(args.paths, args.output))

    sub = commands.add_parser("schema", help="print the JSON Schema of config files")
    sub.set_defaults(run=lambda _: print(json.dumps(config_schema(), indent=2)) or 0)

    sub = commands.add_parser("worker", help="under torchrun: offer this host to a pytest run")
    sub.add_argument("controller", metavar="HOST:PORT", help="where pytest listens")
    sub.add_argument(
        "--wait", metavar="SECONDS", type=seconds, default=600.0, help="for pytest; default 600"
    )
    sub.set_defaults(run=lambda args: worker.run(args.controller, args.wait))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(1_000_000)  # A large report is millions of objects, none of them garbage.
    parser = build_parser()
    args, others = parser.parse_known_args(argv)
    if others and "for_pytest" not in args:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.for_pytest = [word for word in others if word != "--"]
    try:
        return int(args.run(args))
    except RecbenchError as error:
        print(f"recbench: {printable(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("recbench: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
        return 3
