"""Turning a group's failures into one error: the first cause, then its consequences."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

from pytest_recbench._compat.names import PYTEST_PACKAGE
from pytest_recbench.launcher.process import describe_exit
from pytest_recbench.protocol.measuring import NeedsSandbox, Ready
from pytest_recbench.protocol.messages import Exited, Message, Outcome, PhaseDone, StartFailed
from pytest_recbench.redaction import redact
from pytest_recbench.units import name_ranks

_Value = TypeVar("_Value")
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|pair\.cc.*Broken pipe"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
)
_ASSERTED = re.compile(
    r"(?m)(^E +|ranks? [\d, -]+: )(?:AssertionError: )?assert .*(?:\nE(?: .*)?$)*"
)
_HARNESS_FRAME = re.compile(
    rf'/({PYTEST_PACKAGE}|pluggy)/|/pytest_recbench/(plugin|launcher|protocol|rank/(main|hooks))\b|"<string>"'
    r'|"<frozen runpy>"'
)


class RanksError(Exception):
    """The test did not pass on every rank."""

    def __init__(self, outcome: Outcome, text: str) -> None:
        self.text = redact(text)
        super().__init__(self.text)
        self.outcome = outcome
        self.importing: str | None = None
        """The id of the test file whose import failed."""
        self.loop_steps: int | None = None
        """If the user's loop ended too early, how many steps a retry can take."""
        self.side: object = None
        """The `Side` whose ranks it came from."""

    @property
    def summary(self) -> str:
        """The first cause, without its traceback."""
        return self.text.strip().partition("\n")[0]

    def while_importing(self, file: str | None) -> "RanksError":
        """Note which test file was being imported, and return this error."""
        self.importing = file
        return self


def without_asserted_values(text: str) -> str:
    """Remove the values that pytest shows for a failed assert, so that the text can be stored."""
    return _ASSERTED.sub(lambda match: f"{match[1]}AssertionError", text)


class RunEndedError(RanksError):
    """A rank has called `pytest.exit`."""

    def __init__(self, rank: int, exited: Exited) -> None:
        super().__init__("failed", f"rank {rank}: {exited.reason}")
        self.returncode = exited.returncode


def is_fault(message: Message) -> bool:
    """Return whether the message reports a failure that may leave other ranks waiting."""
    return isinstance(message, StartFailed | Exited) or (
        isinstance(message, PhaseDone) and message.outcome not in ("passed", "skipped")
    )


def explain(
    replies: Mapping[int, Message],
    dead: Mapping[int, int | None],
    stacks: Mapping[int, str],
    timeout: float,
    *,
    died_first: bool = True,
) -> RanksError:
    """Build the error for a group whose ranks failed, died, hung or disagreed.

    `replies` and the exit codes in `dead` are in order of arrival. `stacks` holds the ranks that
    are still busy. Equal errors are shown once, and a lost connection to a peer is listed as a
    consequence if there is any other cause.
    """
    ranks_by_error: dict[tuple[Outcome, str, str], list[int]] = defaultdict(list)
    for rank, reply in replies.items():
        if isinstance(reply, Exited):
            return RunEndedError(rank, reply)
        if isinstance(reply, StartFailed):
            ranks_by_error["failed", "could not start", reply.text].append(rank)
        elif isinstance(reply, PhaseDone) and is_fault(reply):
            # Drop object addresses, so that equal tracebacks of different ranks are grouped.
            text = re.sub(r" at 0x[0-9a-f]+", "", reply.text)
            ranks_by_error[reply.outcome, reply.summary, text].append(rank)
    dead = {r: code for r, code in dead.items() if not isinstance(replies.get(r), StartFailed)}
    causes = {key: ranks for key, ranks in ranks_by_error.items() if not _LOST_PEER.search(key[1])}
    consequences = {key: ranks for key, ranks in ranks_by_error.items() if key not in causes}
    if not causes and not dead:
        causes, consequences = consequences, {}

    outcomes = [outcome for outcome, _, _ in causes]
    if outcomes and not dead and "failed" not in outcomes:
        return RanksError(outcomes[0], next(iter(causes))[1])

    deaths = [
        f"{name_ranks(ranks)} {describe_exit(code)}"
        for code, ranks in _ranks_by_value(dead).items()
    ]
    errors = [
        f"{name_ranks(ranks)}: {summary}\n\n{text}".strip()
        for (_, summary, text), ranks in sorted(causes.items(), key=lambda c: c[0][0] != "failed")
    ]
    blocks = deaths + errors if died_first else errors + deaths
    if not blocks:
        return _explain_without_fault(replies, stacks, timeout)
    if stacks:
        blocks.append(f"{name_ranks(stacks)} had not finished, and had to be stopped.")
    blocks += [
        f"As a result, {name_ranks(ranks)}: {summary}"
        for (_, summary, _), ranks in consequences.items()
    ]
    error = RanksError("failed", "\n\n".join(blocks))
    lengths = [reply.loop_steps for reply in replies.values() if isinstance(reply, PhaseDone)]
    error.loop_steps = min(filter(None, lengths), default=None)
    return error


def _explain_without_fault(
    replies: Mapping[int, Message], stacks: Mapping[int, str], timeout: float
) -> RanksError:
    """Build the error for a skip, a hang, or ranks that did not all call `recbench`."""
    if not stacks:
        for reply in replies.values():
            if isinstance(reply, PhaseDone) and reply.outcome == "skipped":
                return RanksError("skipped", reply.summary)
        calls = (Ready, NeedsSandbox)
        measuring = [rank for rank, reply in replies.items() if isinstance(reply, calls)]
        others = replies.keys() - measuring
        return RanksError(
            "failed",
            f"{name_ranks(measuring)} called recbench(...), and {name_ranks(others)} did not. "
            "Call it on every rank.",
        )
    places = {rank: _where_it_waits(reply) for rank, reply in replies.items()}
    places |= {rank: main_thread(stack) for rank, stack in stacks.items()}
    groups = sorted(_ranks_by_value(places).items(), key=lambda place: len(place[1]))
    if len(groups) == 1:
        finding = "every rank is at the same place"
    elif len(groups[0][1]) < len(groups[-1][1]):
        finding = f"{name_ranks(groups[0][1])} not where the others are"
    else:
        finding = "the ranks are at different places"
    blocks = [f"no progress for {round(timeout, 1):g} s: {finding}"]
    blocks += [f"{name_ranks(ranks)}:\n{place}" for place, ranks in groups]
    blocks.append("If the test is only slow, raise its `timeout` setting.")
    if any("/rank/loops/running.py" in stack for stack in stacks.values()):
        blocks.append(
            "If the loop is running and its steps are not seen, name the function whose return "
            'ends one, as in step_on="train_step".'
        )
    return RanksError("failed", "\n\n".join(blocks))


def _where_it_waits(reply: Message) -> str:
    if not isinstance(reply, PhaseDone):
        return "  done with its part, and waiting for the others"
    return f"  skipped: {reply.summary}" if reply.outcome == "skipped" else "  finished this phase"


def main_thread(dump: str) -> str:
    """Return the main thread's stack from a faulthandler dump, without the harness's frames.

    faulthandler lists that thread last, innermost frame first. The result is outermost first.
    """
    frames = dump.strip().split("\n\n")[-1].splitlines()[1:]
    own = [frame for frame in frames if not _HARNESS_FRAME.search(frame)]
    return (
        "\n".join(reversed(own or frames)) or "  gave no stack: it may be stopped, or in the kernel"
    )


def _ranks_by_value(values: Mapping[int, _Value]) -> dict[_Value, list[int]]:
    groups: dict[_Value, list[int]] = defaultdict(list)
    for rank, value in values.items():
        groups[value].append(rank)
    return groups
