"""Command-line and ini options. Every pytest run imports this, so it imports almost nothing."""

import argparse
import os

import pytest

from pytest_recbench._compat import pytest_internals
from pytest_recbench.errors import RecbenchError
from pytest_recbench.option_types import count, seconds, text

DEFAULT_LISTEN = "127.0.0.1:29600"
DEFAULT_JOIN_TIMEOUT = 300


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("recbench", "distributed benchmarks (recbench)").addoption
    add(
        "--recbench-gpus",
        type=count,
        metavar="N",
        help="Use N GPUs, one rank on each. --gpus N is the same.",
    )
    add("--recbench-cpus", type=count, metavar="N", help="Use N CPU ranks.")
    add(
        "--recbench-hosts",
        type=count,
        metavar="N",
        help="Spread the devices over N hosts, each of which joins with `recbench worker`.",
    )
    add(
        "--recbench-launcher",
        choices=["torchrun", "monarch"],
        help="Who starts those hosts: you, with torchrun (the default), or a Monarch job.",
    )
    add(
        "--recbench-keep-job",
        action="store_true",
        help="Leave the Monarch job running, and use one that was left so.",
    )
    add(
        "--recbench-listen",
        type=text,
        metavar="HOST:PORT",
        help=f"Where those hosts join. Default: {DEFAULT_LISTEN}.",
    )
    add(
        "--recbench-join-timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"How long to wait for a host to join or come back. Default: {DEFAULT_JOIN_TIMEOUT}.",
    )
    add(
        "--recbench-shared-dir",
        type=text,
        metavar="DIR",
        help="A folder that all hosts mount, for shared_tmp_path.",
    )
    add("--recbench-update", action="store_true", help="Write the selected benchmarks' baselines.")
    add("--recbench-prune", action="store_true", help="Remove baselines whose test is gone.")
    add(
        "--recbench-baselines",
        type=text,
        metavar="DIR",
        help="The baseline folder. Default: baselines/ in the root directory.",
    )
    add(
        "--recbench-strict",
        action="store_true",
        help="Also fail what is new, or lacks its devices. Needs --gpus or --recbench-cpus.",
    )
    add(
        "--recbench-allow",
        action="append",
        type=text,
        metavar="'PATTERN [METRIC +N%]'",
        help="Let an intended change of these tests through. Repeatable.",
    )
    add(
        "--recbench-inconclusive",
        choices=["pass", "fail"],
        help="What an inconclusive verdict does to its test. Default: pass.",
    )
    add(
        "--recbench-gate",
        choices=["all", "counters", "none"],
        help="What may fail a test; counters skips the timing. Default: all.",
    )
    add(
        "--recbench-tolerance",
        type=text,
        metavar="PERCENT",
        help="The slowdown to allow in tests that set none. Default: 5%%.",
    )
    add(
        "--recbench-budget",
        type=seconds,
        metavar="SECONDS",
        help="The time that timing a benchmark may take, in tests that set none. Default: 20.",
    )
    add(
        "--recbench-culprits",
        choices=["bounded", "unbounded", "off"],
        help="Undo hunks of the diff to find a failure's cause. Default: bounded, by the budget.",
    )
    add(
        "--recbench-against",
        type=text,
        metavar="REF",
        help="Compare with this git revision, or a branch's merge base, instead of with baselines.",
    )
    add(
        "--recbench-against-python",
        type=text,
        metavar="PATH",
        help="Compare with the environment of this interpreter, side by side.",
    )
    add(
        "--recbench-pairing",
        choices=["live", "sequential"],
        help="Keep both versions in memory, or run one at a time. Default: live.",
    )
    add(
        "--recbench-no-rounds",
        action="store_true",
        help="Finish each benchmark before the next, instead of sharing fresh ranks between them.",
    )
    add(
        "--recbench-tests",
        choices=["own", "current"],
        help="Which benchmarks the other revision runs: its own, or today's. Default: own.",
    )
    add(
        "--recbench-set",
        action="append",
        type=text,
        metavar="KEY=VALUE",
        help="Override a setting in every test; [a, b] sweeps it. Repeatable.",
    )
    add("--recbench-json", type=text, metavar="PATH", help="Write the results as JSON.")
    add(
        "--recbench-record",
        type=text,
        metavar="DIR",
        help="Save each benchmark's communication, for the `trace` setting to replay.",
    )
    for form, what in (("html", "one page"), ("markdown", "a comment"), ("csv", "CSV")):
        add(f"--recbench-{form}", type=text, metavar="PATH", help=f"Write the results as {what}.")
    add("--recbench-history", type=text, metavar="DIR", help="Add the results to this folder.")
    add(
        "--recbench-profile",
        type=text,
        metavar="DIR",
        help="Save each benchmark's profiler traces, stacks and memory timelines.",
    )
    add(
        "--recbench-simulate",
        type=text,
        metavar="HARDWARE",
        help="Predict, instead of running, on --gpus N of: v100, a100, h100, or a YAML file.",
    )
    # For `recbench bisect`: run this commit in place of the working tree, and only this test.
    add("--recbench-revision", type=text, help=argparse.SUPPRESS)
    add("--recbench-only", type=text, help=argparse.SUPPRESS)
    parser.addini("recbench_settings", "Default settings, one KEY=VALUE a line.", type="linelist")


def add_gpus_shorthand(parser: pytest.Parser) -> None:
    """Add `--gpus`, unless a conftest or another plugin has taken that name."""
    if not pytest_internals.has_option(parser, "--gpus"):
        parser.getgroup("recbench").addoption(
            "--gpus", dest="recbench_gpus", type=count, metavar="N", help="--recbench-gpus N"
        )


def any_given(config: pytest.Config) -> bool:
    return any(value for name, value in vars(config.option).items() if name.startswith("recbench_"))


def refuse_conflicts(config: pytest.Config, under_xdist: bool) -> None:
    """Raise an error for options that contradict each other, or the way that pytest was run."""
    option = config.option
    paired = option.recbench_against or option.recbench_against_python
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise RecbenchError(
            "pytest is running under torchrun, where each copy would run tests on its own and "
            "reduce with whatever the others happen to send. Run it once, as `pytest --gpus N`: "
            "it starts the ranks itself. For several hosts, add `--recbench-hosts H "
            "--recbench-listen HOST:PORT`, and on each of them run `torchrun --standalone "
            "--nproc-per-node gpu -m pytest_recbench worker HOST:PORT`"
        )
    for_hosts = option.recbench_listen or option.recbench_join_timeout or option.recbench_shared_dir
    if for_hosts and not option.recbench_hosts:
        raise RecbenchError(
            "--recbench-listen, --recbench-join-timeout and --recbench-shared-dir need "
            "--recbench-hosts N"
        )
    if option.recbench_launcher and not option.recbench_hosts:
        raise RecbenchError("--recbench-launcher needs --recbench-hosts N")
    if option.recbench_keep_job and option.recbench_launcher != "monarch":
        raise RecbenchError("--recbench-keep-job needs --recbench-launcher monarch")
    if option.recbench_hosts and under_xdist:
        raise RecbenchError("hosts join one pytest process; run --recbench-hosts without -n")
    if option.recbench_gpus and option.recbench_cpus:
        raise RecbenchError("give --gpus or --recbench-cpus, not both")
    if option.recbench_strict and not (option.recbench_gpus or option.recbench_cpus):
        raise RecbenchError(
            "--recbench-strict needs the devices named: add --gpus N or --recbench-cpus N"
        )
    if option.recbench_strict and option.recbench_gate == "none":
        raise RecbenchError(
            "--recbench-strict never passes without checking, and --recbench-gate none checks "
            "nothing; drop one"
        )
    if paired and (option.recbench_update or option.recbench_prune):
        raise RecbenchError(
            "a paired run uses no baselines; run --recbench-update or --recbench-prune on its own"
        )
    if option.recbench_pairing and not paired:
        raise RecbenchError(
            "--recbench-pairing needs --recbench-against or --recbench-against-python"
        )
    if option.recbench_tests == "current" and not option.recbench_against:
        raise RecbenchError(
            "--recbench-tests current needs --recbench-against or `recbench bisect`"
        )
    if option.recbench_simulate and (paired or option.recbench_hosts or option.recbench_record):
        raise RecbenchError(
            "--recbench-simulate compares with its own baselines, on this host: it takes no "
            "--recbench-against, --recbench-hosts or --recbench-record"
        )
    if option.recbench_prune and under_xdist:
        raise RecbenchError("--recbench-prune must see the whole collection; run it without -n")
