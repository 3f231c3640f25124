"""The `Message` base class, and the messages that take a rank through the phases of a test."""

from typing import Any, Literal

from pydantic import BaseModel, Field, JsonValue

from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.platform import DeviceKind

MESSAGE_TYPES: dict[bytes, type["Message"]] = {}


class Message(BaseModel):
    """The base of all messages. Each is sent under its class name, which must be unique."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        MESSAGE_TYPES[cls.__name__.encode()] = cls


# The phases of a test


class Listening(Message):
    """Rank 0's first message in a group on several hosts: the rendezvous ports that it picked."""

    store_port: int
    master_port: int


class Joined(Message):
    """A new rank has its device and process group. Sent back, it lets the rank run user code."""


class Importing(Message):
    """A rank is about to import this test file. Needs no answer.

    `file` is empty while pytest starts and loads conftests.
    """

    file: str


class Credentials(Message):
    """Secrets that a rank has found, to be redacted from its output. Needs no answer."""

    values: list[str] = Field(repr=False)


class Needs(BaseModel):
    """The device, world size and timeout that a test asks for. None means the run's default."""

    device: DeviceKind | None
    world_size: int | None
    timeout: float


class Collected(Message):
    """The ids of the tests that a new rank has collected."""

    ids: list[str]
    errors: dict[str, str]
    """Tracebacks, by the id of the file or class that failed to collect."""
    broken: list[str] = []
    """The ids in `errors` that really failed, as opposed to being skipped."""
    benchmarks: dict[str, Needs] = {}
    """With `Job.list_paths`, the selected tests that use the `recbench` fixture."""


class StartFailed(Message):
    text: str


class Setup(Message):
    """Set up this test. `next_id` is the following test, which decides what fixtures are kept."""

    id: str
    next_id: str | None


class Proceed(Message):
    """Go on to the test's next phase."""

    skip_call: bool = False
    times_next: bool = False
    """Whether these ranks will time the next test, so that residual state must be cleared."""
    last: bool = False
    """The ranks will be stopped after this test, so they need not tidy up for another."""


class Stop(Message):
    """Tear down what is set up, and exit."""


class Exited(Message):
    """The test has called `pytest.exit`."""

    reason: str
    returncode: int | None


class Settle(Message):
    """Wait for the collectives that the test left pending, then send this back."""

    needs_fresh_process: bool = False
    """In the reply: whether the rank holds too much leftover memory to time the next test."""


class RankWarning(BaseModel, frozen=True):
    category: str
    text: str
    filename: str
    lineno: int


Outcome = Literal["passed", "failed", "skipped", "xfailed", "unsupported"]


class PhaseDone(Message):
    """How a test's set-up, call or teardown ended on one rank."""

    outcome: Outcome
    summary: str = Field(default="", repr=False)
    """One line: the exception, or the reason for a skip."""
    text: str = Field(default="", repr=False)
    loop_steps: int | None = None
    """If it failed because the user's loop ended, how many steps the loop gave."""
    xfail: tuple[str, bool] | None = None
    """The reason and strictness of an xfail mark that passed."""
    sections: list[tuple[str, str]] = Field(default=[], repr=False)
    properties: list[tuple[str, JsonValue]] = []
    subtests: list[dict[str, JsonValue]] = []
    warnings: list[RankWarning] = []
    recorded: dict[str, Reading] = {}
    """What the test has given to `recbench.record`."""
    reusable: bool = True
    """Whether the rank is clean enough to run another test."""
    collectives_issued: dict[str, int] = {}
    """How many collectives the rank has issued, by process group."""


# A debugger on a rank


class Prompt(Message):
    """The output of a rank's debugger, which waits for `Typed`."""

    text: str = Field(repr=False)


class Typed(Message):
    """What the user has typed at a rank's debugger."""

    line: str | None
    """None if another rank has the terminal, in which case this one continues."""


# The files that a rank has used


class ListImports(Message):
    """Ask which of the project's files the rank has read."""

    of_this_test: bool = False
    """Leave out other tests' files, and add what was opened."""


class Imports(Message):
    """The reply to `ListImports`."""

    files: dict[str, str]
    """Digests of the project's imported files, by their path within it."""
    misplaced: list[str]
    """Project code that was imported from outside this side's tree."""
    opened: list[str] = []
    """The project's other files that were read."""
    installed: list[str] = []
    """The top-level packages that were imported from site-packages."""
    incomplete: bool = False
    """Whether the test may have read any other file unseen, as a script or a child process can."""
    shared: list[str] = []
    """The files that the other revision's code has read from the working tree."""
