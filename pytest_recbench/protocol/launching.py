"""What the controller asks of a launcher, and what a new rank is told."""

from pydantic import BaseModel, Field, JsonValue

from pytest_recbench.protocol.messages import Message
from pytest_recbench.records.platform import DeviceKind


class Redirect(BaseModel):
    """Import the project from `target` wherever it would come from `source`."""

    source: str
    target: str
    linked: list[str] = []
    """Where the working tree's links lead. The revision may not write there either."""


class CurrentTests(BaseModel, frozen=True):
    """What a revision takes from the working tree, by paths within the project."""

    files: tuple[str, ...] = ()
    """These replace the revision's."""
    folders: tuple[str, ...] = ()
    """Of these it takes the files that it lacks."""


class Revert(BaseModel, frozen=True):
    """Lines of a file to replace with those of an earlier commit, or else the whole file."""

    path: str
    old_path: str
    lines: tuple[int, int] | None = None
    """As a slice."""
    old_lines: tuple[int, int] = (0, 0)


class Undo(BaseModel, frozen=True):
    """A private copy of the candidate, with some of its changes since `Job.revision` undone."""

    candidate: str | None
    """A commit, or else the working tree."""
    reverts: tuple[Revert, ...]


class WorldSpec(BaseModel):
    """The `World` that a rank joins. The controller cannot import one, so it gives the name."""

    name: str = "pytest_recbench.rank.world:World"
    arguments: dict[str, JsonValue] = {}


class SandboxSpec(BaseModel, frozen=True):
    """Whether a test's ranks must be confined, and where they may write."""

    script: bool = False
    """Whether it is known to run a script or a command."""
    command: bool = False
    writes: tuple[str, ...] = ()
    """The setting: absolute paths, of which those that end with a slash are folders."""


class Job(BaseModel):
    """The pytest run that every rank of a group repeats."""

    args: list[str]
    cwd: str
    rootdir: str
    files: dict[str, str]
    """The paths of the test files, by their ids."""
    libraries: list[str] = []
    """Modules to import before pytest starts. The launcher has those that it may fork with."""
    list_paths: list[str] | None = None
    """Paths to collect in their place, with pytest's selection, to list the benchmarks there."""
    watches_files: bool = False
    """Whether ranks note which of the project's files they open."""
    checks_out: bool = False
    """Whether this side or the other runs a revision."""
    reference: str | None = None
    """Set unless this side is the user's own code in their own Python: the name of the folder that
    takes its `writes`. The host makes that a path."""
    sandbox: SandboxSpec = SandboxSpec()
    options: dict[str, JsonValue] = {}
    """Option values that the controller worked out, and ranks must not work out anew."""
    has_cache: bool
    coverage_file: str | None = None
    project: str
    """The folder whose imported files ranks report."""
    revision: str | None = None
    """The project's commit to run, in place of the working tree."""
    current_tests: CurrentTests = CurrentTests()
    undo: Undo | None = None
    redirect: Redirect | None = None
    """Filled in by the host that has exported the revision."""
    shared_folder: str | None = None
    """A folder that every host sees."""
    no_terminal: str | None = None
    """Why no debugger can be opened."""
    timed: bool = False
    """Whether steps may be timed, so that ranks must cost what ordinary processes do."""
    world: WorldSpec = WorldSpec()


class Runtime(BaseModel):
    """The interpreter that ranks are forked from."""

    python: str | None
    """None is the one that the host itself runs in."""
    device: DeviceKind
    path: list[str]
    replace_path: bool
    """Otherwise `path` goes before the interpreter's own."""
    environment: dict[str, str] = Field(repr=False)
    modules: list[str]
    """To import before forking."""


class Preload(Message):
    modules: list[str]


class Spawn(Message):
    """Start one rank. Its channel is passed along with this message."""

    group: int
    run_id: str
    """Names the group among those of all runs."""
    rank: int
    world_size: int
    device: DeviceKind
    environment: dict[str, str]
    job: Job
    store: tuple[str, int] | None = None
    """Where a group of several hosts meets. Rank 0 is given port 0, and picks one."""


class Spawned(Message):
    pid: int


class Poll(Message):
    """Ask for a group's exit codes and output."""

    group: int
    stacks: list[int] = []
    """The ranks whose stacks are wanted."""


class Kill(Message):
    """End ranks, with all that they have started: by SIGTERM, and after a while by SIGKILL."""

    group: int
    ranks: list[int] | None = None
    """None ends the whole group and forgets it."""


class Pause(Message):
    """Stop a group's ranks and all that they have started, or let them go on."""

    group: int
    paused: bool


class ProcessStatus(BaseModel):
    exit_code: int | None
    stdout: str = Field(repr=False)
    stderr: str = Field(repr=False)
    stack: str = ""


class Status(Message):
    """The answer to Poll, Pause and Kill. Output is handed over once."""

    ranks: dict[int, ProcessStatus]
    losses: list[str] = []
    """What a group that has ended was to leave on the disk, and could not."""
