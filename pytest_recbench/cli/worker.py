"""`recbench worker`: offer this host to a pytest run, and come back after a lost connection."""

import contextlib
import os
import sys

from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher.agent import Agent, Joiner
from pytest_recbench.launcher.process import die_with_parent
from pytest_recbench.protocol.channel import ChannelError, parse_address, read_secret
from pytest_recbench.protocol.environment import SUPERVISOR_VARIABLE


def run(controller: str, wait: float) -> int:
    # torchrun starts a copy for each device. Only the first serves the host, and forks all of its
    # ranks, so that a rank can be replaced without torchrun restarting the whole job.
    if os.environ.get("LOCAL_RANK", "0") != "0":
        return 0
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _bind_to_torchrun()
    if SUPERVISOR_VARIABLE in os.environ:
        die_with_parent(int(os.environ[SUPERVISOR_VARIABLE]))
    worker = Joiner(parse_address(controller), read_secret(os.environ))
    returning = False
    while True:
        channel, admitted = worker.join(wait, returning=returning)
        _say(f"joined pytest at {controller}")
        try:
            Agent(admitted, lambda: worker.connect()[0]).serve(channel)
        except ChannelError as error:
            _say(f"lost pytest ({error}), and stopped the ranks")
            returning = True
        else:
            _say("the run has ended")
            return 0


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"recbench: {text}", file=sys.stderr, flush=True)


def _bind_to_torchrun() -> None:
    """Make this worker exit with torchrun, and refuse to run if torchrun pinned it to cores."""
    agent = os.getppid()
    die_with_parent(agent)  # torchrun gives this process its own session, which would outlive it
    if os.sched_getaffinity(0) != os.sched_getaffinity(agent):
        raise RecbenchError(
            "torchrun has bound this worker to some of the cores, and every rank would inherit "
            "them. Start it without --numa-binding."
        )
