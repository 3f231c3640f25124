"""Starting a group of ranks for a test, even if other test files crash or hang on import."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.group import Observer, RankGroup
from pytest_recbench.controller.groups.hosts import Placement
from pytest_recbench.ids import file_of, function_of
from pytest_recbench.launcher.local import START_TIMEOUT
from pytest_recbench.protocol.launching import Job, SandboxSpec, WorldSpec
from pytest_recbench.protocol.messages import Collected, Joined
from pytest_recbench.records.platform import DeviceKind
from pytest_recbench.units import name_ranks

_SUPERVISOR_WORLD = "pytest_recbench.rank.loops.commands.worlds:SupervisorWorld"


@dataclass(frozen=True)
class Test:
    """A test, and what it requires of the ranks that run it."""

    __test__ = False

    id: str
    device: DeviceKind
    world_size: int
    timeout: float
    next_id: str | None = None
    """The test that these ranks run next, which decides what fixtures are torn down."""
    world: WorldSpec = field(default_factory=WorldSpec)
    sandbox: SandboxSpec = field(default_factory=SandboxSpec)
    timed: bool = False
    """Whether it will be timed, and so needs ranks in which nothing distorts timings."""
    counts_kernels: bool = False
    attaches_cupti: bool = False
    """Whether the launch that counts also runs a GPU's profiler, and so cannot be timed."""
    last: bool = False
    """Whether its ranks will run no other test after it."""
    fresh: bool = False
    """Whether its ranks must not have run any other test."""
    loop_steps: int | None = None
    """How many steps a launch can take, once its loop has been seen to end."""

    def running_a_program(self, *, is_command: bool) -> "Test":
        """Return a copy that runs a script in a sandbox, or a command under one supervisor rank."""
        sandbox = self.sandbox.model_copy(update={"script": True, "command": is_command})
        if not is_command:
            return replace(self, sandbox=sandbox)
        if self.world != WorldSpec():
            raise RanksError("unsupported", "a command cannot be simulated, whereas a script can")
        world = WorldSpec(name=_SUPERVISOR_WORLD, arguments={"size": self.world_size})
        return replace(self, sandbox=sandbox, world=world, world_size=1, next_id=None)

    @property
    def file(self) -> str:
        return file_of(self.id)


@dataclass(frozen=True)
class ImportLimits:
    """How long ranks may take to import each test file."""

    timeouts: Mapping[str, float]
    """The longest timeout of any test in each file, by the file's id."""
    allowance: float
    """Seconds added to that timeout, for the time that a normal import takes."""


class MissingTestError(RanksError):
    """The ranks' collection does not hold the test."""


class GroupStarter:
    """Starts groups for one side. A file that kills ranks on import is left out of later ones."""

    def __init__(
        self,
        place: Callable[[DeviceKind, int], Placement],
        job: Job,
        observer: Observer,
        limits: ImportLimits,
    ) -> None:
        self._place = place
        self._job = job
        self._observer = observer
        self._limits = limits
        self._fatal_imports: set[str] = set()
        """Files whose import has killed or hung a rank: only their own tests get them."""

    def start(
        self, test: Test, await_previous_group: Callable[[], bool]
    ) -> tuple[RankGroup, list[Collected]]:
        """Start a group for the test, and return it with what each rank has collected.

        The new ranks open their devices and rendezvous while the previous group exits.
        `await_previous_group` waits for that exit, whose clean-up must come before any user code.
        """
        while True:
            unwanted = self._fatal_imports - {test.file}
            files = {id_: path for id_, path in self._job.files.items() if id_ not in unwanted}
            changes = {"files": files, "world": test.world, "sandbox": test.sandbox}
            job = self._job.model_copy(update=changes)
            if job.list_paths:
                job.args = [*(f"--ignore={job.rootdir}/{file}" for file in unwanted), *job.args]
            try:
                return self._attempt(test, job, await_previous_group)
            except RanksError as error:
                suspects = job.list_paths and error.importing not in self._fatal_imports
                if not (error.importing and (suspects or error.importing in files)):
                    raise
                self._fatal_imports.add(error.importing)
                if error.importing == test.file:
                    text = f"{error.text}\n\nThis happened while {test.file} was being imported."
                    raise RanksError("failed", text) from None

    def _attempt(
        self, test: Test, job: Job, await_previous_group: Callable[[], bool]
    ) -> tuple[RankGroup, list[Collected]]:
        def import_timeout(file: str) -> float:
            return round(self._limits.timeouts.get(file, test.timeout) + self._limits.allowance)

        try:
            group = self._join(test, job)
        except RanksError:
            # The previous group may have held what this one needs, such as an exclusive GPU.
            if not await_previous_group():
                raise
            group = self._join(test, job)
        with _killed_on_failure(group):
            await_previous_group()
            group.broadcast(Joined())
            replies = group.gather(max(test.timeout, START_TIMEOUT), import_timeout)
        return group, [reply for reply in replies if isinstance(reply, Collected)]

    def _join(self, test: Test, job: Job) -> RankGroup:
        group = RankGroup(self._place(test.device, test.world_size), job, self._observer)
        with _killed_on_failure(group):
            group.gather(max(test.timeout, START_TIMEOUT))
        return group


@contextlib.contextmanager
def _killed_on_failure(group: RankGroup) -> Iterator[None]:
    try:
        yield
    except BaseException:
        group.kill()
        raise


def check_collected(collections: list[Collected], test_id: str) -> None:
    """Raise `RanksError` unless every rank has collected the test."""
    lacking = [rank for rank, found in enumerate(collections) if test_id not in found.ids]
    if not lacking:
        return
    found = collections[lacking[0]]
    for node, error in found.errors.items():
        if node in ("", ".") or test_id.startswith((f"{node}::", f"{node}/")):
            raise RanksError("failed", f"{name_ranks(lacking)} could not collect {node}\n\n{error}")
    siblings = [id_ for id_ in found.ids if function_of(id_) == function_of(test_id)]
    raise MissingTestError(
        "failed",
        f"{name_ranks(lacking)} did not collect this test. Test ids must be the same in every "
        "process, so keep random values and the rank out of them."
        + "".join(f"\n  collected there: {id_}" for id_ in siblings[:5]),
    )
