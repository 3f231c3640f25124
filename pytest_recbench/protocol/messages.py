"""What a message is, and the messages that take a rank through the phases of a test."""

from typing import Any, Literal

from pydantic import BaseModel, Field, JsonValue

from pytest_recbench.records.baselines import Reading
from pytest_recbench.records.platform import DeviceKind

MESSAGE_TYPES: dict[bytes, type["Message"]] = {}


class Message(BaseModel):
    """Sent under its class name."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        MESSAGE_TYPES[cls.__name__.encode()] = cls


# The phases of a test


class Listening(Message):
    """Rank 0's first message, in a group of several hosts."""

    store_port: int
    master_port: int


class Joined(Message):
    """A new rank has its device and its group. Sent back, it lets the rank run the user's code."""


class Importing(Message):
    """Needs no answer. The file's id is empty while pytest starts and loads conftests."""

    file: str


class Credentials(Message):
    """Needs no answer. A rank has come upon these, and its output must be cleared of them."""

    values: list[str] = Field(repr=False)


class Needs(BaseModel):
    """Where a test asks to run. None leaves it to the run."""

    device: DeviceKind | None
    world_size: int | None
    timeout: float


class Collected(Message):
    """The ids of the tests that a new rank has collected."""

    ids: list[str]
    errors: dict[str, str]
    """Tracebacks, by the id of the file or class that failed to collect."""
    broken: list[str] = []
    """Those of them that were not merely skipped."""
    benchmarks: dict[str, Needs] = {}
    """In a survey, the selected tests that use the `recbench` fixture."""


class StartFailed(Message):
    text: str


class Setup(Message):
    """Begin this test. The next one's id says which fixtures may stay set up."""

    id: str
    next_id: str | None


class Proceed(Message):
    """Go on to the test's next phase."""

    skip_call: bool = False
    times_next: bool = False
    """Whether the next test is to be timed here, so that leftovers must be cleared away."""
    last: bool = False
    """The ranks will be stopped after this test, so they need not tidy up for another."""


class Stop(Message):
    """Tear down what is set up, and exit."""


class Exited(Message):
    """The test has called `pytest.exit`."""

    reason: str
    returncode: int | None


class Settle(Message):
    """Wait for the collectives that the test left under way, then send this back."""

    needs_fresh_process: bool = False
    """In the answer: whether the rank holds much memory that is not the next test's own."""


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
    """If it failed because the user's loop ended, the steps that this gave."""
    xfail: tuple[str, bool] | None = None
    """The reason and strictness of an xfail mark that passed."""
    sections: list[tuple[str, str]] = Field(default=[], repr=False)
    properties: list[tuple[str, JsonValue]] = []
    subtests: list[dict[str, JsonValue]] = []
    warnings: list[RankWarning] = []
    recorded: dict[str, Reading] = {}
    """What the test has given to `recbench.record`."""
    reusable: bool = True
    collectives_issued: dict[str, int] = {}
    """By process group."""


# A debugger on a rank


class Prompt(Message):
    text: str = Field(repr=False)


class Typed(Message):
    """What the user has typed at a rank's debugger."""

    line: str | None
    """None: another rank has the terminal, so run on."""


class ListImports(Message):
    """Ask which of the project's files the rank has read."""

    of_this_test: bool = False
    """Leave out other tests' files, and add what was opened."""


class Imports(Message):
    files: dict[str, str]
    """Digests of the project's imported files, by their path within it."""
    misplaced: list[str]
    """The project's code that came from elsewhere than this side's tree."""
    opened: list[str] = []
    """The project's other files that were read."""
    installed: list[str] = []
    """The top-level packages that were imported from site-packages."""
    incomplete: bool = False
    """Whether the test may have read any other file unseen, as a script or a child process can."""
    shared: list[str] = []
    """The files that the other revision's code has read from the working tree."""
