"""What the controller asks of a launcher, and what a new rank is told."""

from pydantic import BaseModel, Field, JsonValue

from pytest_recbench.protocol.messages import Message
from pytest_recbench.records.platform import DeviceKind


class Redirect(BaseModel):
    """Import the project from `target` wherever it would come from `source`."""

    source: str
    target: str
    linked: list[str] = []
    """The outside targets of the working tree's symlinks. The revision may not write there."""


class CurrentTests(BaseModel, frozen=True):
    """What a revision takes from the working tree, by paths within the project."""

    files: tuple[str, ...] = ()
    """These replace the revision's."""
    folders: tuple[str, ...] = ()
    """From these folders, the revision gets only the files that it lacks."""


class Revert(BaseModel, frozen=True):
    """Lines of a file to replace with those of an earlier commit, or else the whole file."""

    path: str
    old_path: str
    lines: tuple[int, int] | None = None
    """The slice bounds of the lines to replace. None replaces the whole file."""
    old_lines: tuple[int, int] = (0, 0)


class Undo(BaseModel, frozen=True):
    """A private copy of the candidate, with some of its changes since `Job.revision` undone."""

    candidate: str | None
    """The candidate's commit, or None for the working tree."""
    reverts: tuple[Revert, ...]


class WorldSpec(BaseModel):
    """The `World` that a rank joins. The controller cannot import one, so it gives the name."""

    name: str = "pytest_recbench.rank.world:World"
    arguments: dict[str, JsonValue] = {}


class SandboxSpec(BaseModel, frozen=True):
    """Whether a test's ranks must be confined, and where they may write."""

    script: bool = False
    """Whether the test is known to run a script or a command."""
    command: bool = False
    writes: tuple[str, ...] = ()
    """The `writes` setting as absolute paths. Those that end with a slash are folders."""


class Job(BaseModel):
    """The pytest run that every rank of a group repeats."""

    args: list[str]
    cwd: str
    rootdir: str
    files: dict[str, str]
    """The paths of the test files, by their ids."""
    libraries: list[str] = []
    """Modules to import before pytest starts. The launcher preloads the fork-safe ones."""
    list_paths: list[str] | None = None
    """If set, collect these paths in place of `files`, to list the selected benchmarks there."""
    watches_files: bool = False
    """Whether ranks note which of the project's files they open."""
    checks_out: bool = False
    """Whether this side or the other runs a revision."""
    reference: str | None = None
    """The name of the folder that takes this side's `writes`, which the host turns into a path.
    None if the side is the working tree in the user's own Python."""
    sandbox: SandboxSpec = SandboxSpec()
    options: dict[str, JsonValue] = {}
    """Option values that the controller has computed, and ranks must not compute again."""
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
    """Why no debugger can be opened, or None if one can."""
    timed: bool = False
    """Whether steps may be timed, so that ranks must perform like ordinary, unforked processes."""
    world: WorldSpec = WorldSpec()


class Runtime(BaseModel):
    """The interpreter that ranks are forked from."""

    python: str | None
    """The interpreter's path. None means the one that the host itself runs in."""
    device: DeviceKind
    path: list[str]
    replace_path: bool
    """Whether `path` replaces the interpreter's `sys.path`, or else goes before it."""
    environment: dict[str, str] = Field(repr=False)
    modules: list[str]
    """The modules to import before forking."""


class Preload(Message):
    """Import these modules in the launcher. Needs no answer."""

    modules: list[str]


class Spawn(Message):
    """Start one rank. Its channel is passed along with this message."""

    group: int
    run_id: str
    """An id for the group that is unique across pytest runs."""
    rank: int
    world_size: int
    device: DeviceKind
    environment: dict[str, str]
    job: Job
    store: tuple[str, int] | None = None
    """The rendezvous address of a group on several hosts. Rank 0 gets port 0, and picks one."""


class Spawned(Message):
    pid: int


class Poll(Message):
    """Ask for a group's exit codes and output."""

    group: int
    stacks: list[int] = []
    """The ranks whose stacks are wanted."""


class Kill(Message):
    """End ranks and their descendants: by SIGTERM, and after a grace period by SIGKILL."""

    group: int
    ranks: list[int] | None = None
    """None ends the whole group and forgets it."""


class Pause(Message):
    """Suspend or resume a group's ranks and their descendants."""

    group: int
    paused: bool


class ProcessStatus(BaseModel):
    exit_code: int | None
    stdout: str = Field(repr=False)
    stderr: str = Field(repr=False)
    stack: str = ""


class Status(Message):
    """The reply to `Poll`, `Pause` and `Kill`. It holds only the output since the last one."""

    ranks: dict[int, ProcessStatus]
    losses: list[str] = []
    """Errors about files that an ended group wrote, and that could not be kept."""
