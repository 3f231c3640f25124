"""pytest's hooks on a rank: run the real tests, one phase at a time, as the controller says."""

import contextlib
import gc
import importlib
import signal
import sys
import time
import traceback
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from pytest_recbench import redaction, stack
from pytest_recbench._compat import pytest_internals
from pytest_recbench.errors import RecbenchError
from pytest_recbench.launcher import process
from pytest_recbench.plugin import entry
from pytest_recbench.plugin.fixtures import ON_RANK
from pytest_recbench.plugin.markers import configs_read, explicit_settings, own_criteria
from pytest_recbench.protocol import messages
from pytest_recbench.protocol.channel import Channel, ChannelError
from pytest_recbench.protocol.launching import Job
from pytest_recbench.protocol.measuring import Abandon
from pytest_recbench.protocol.output import bounded
from pytest_recbench.protocol.paths import redirected
from pytest_recbench.rank import host, imports, listing, pytest_options
from pytest_recbench.rank.host import Sharing
from pytest_recbench.rank.imports import OpenedFiles
from pytest_recbench.rank.reporting import PhaseRecorder, Scrubber, redact_values
from pytest_recbench.sandbox.base import Sandbox
from pytest_recbench.settings.vocabulary import SettingsUsage, complete

if TYPE_CHECKING:
    from pytest_recbench.rank.setup_cost import SetupCost
    from pytest_recbench.rank.state import TestState
    from pytest_recbench.rank.world import World


# The built-in workloads are a plugin that builds on this package, so they are loaded by name.
_WORKLOADS = "pytest_recbench.workloads.fixtures"


def import_or_diagnose(name: str) -> None:
    """Import a library, or raise an error that explains why it fails. A failure is not retried."""
    failure: object = process.preload_errors.get(name)
    if failure is None:
        try:
            importlib.import_module(name)
        except Exception as error:
            failure = process.preload_errors[name] = f"{type(error).__name__}: {error}"
    if failure is not None:
        raise RecbenchError(stack.explain_import_failure(failure))


class RankPlugin:
    """Makes a rank's pytest run what the controller asks for, for as long as the rank lives.

    It collects the test files and reports their ids. Then, for each `Setup`, it runs that test
    through pytest's usual protocol, stopping after every phase to report it and await `Proceed`.
    After the teardown it says whether the process is still clean enough for another test.
    """

    def __init__(
        self, job: Job, channel: Channel, world: "World", sharing: Sharing, sandbox: Sandbox
    ) -> None:
        from pytest_recbench.rank.reuse import LeakedState, Leftovers
        from pytest_recbench.rank.setup_cost import ImportMemory

        self.world = world
        self.collected = False
        self._job = job
        self._channel = channel
        self._sharing = sharing
        self._sandbox = sandbox
        self._leaked = LeakedState(world)
        self._leftovers = Leftovers(world)
        self._items: list[pytest.Item] = []
        self._errors: dict[str, str] = {}
        self._broken: list[str] = []
        self._recorder = PhaseRecorder(sandbox)
        self._clean_states: dict[str, object] = {}
        self._last_phase = messages.PhaseDone(outcome="passed")
        self._tests_begun = 0
        self._test_file = Path()
        self._following: pytest.Item | None = None
        self._threads_before: dict[int, int] = {}
        self._file_ids = {path: id_ for id_, path in job.files.items()}
        self._files_read = set(job.files.values())
        self._debug_failures = self._is_benchmark = False
        self._stopping = self._last_test = self._next_is_timed = self._abandoned = False
        self._setup_cost: SetupCost | None = None
        self._state: TestState | None = None
        root = redirected(job.rootdir, job.redirect) if job.redirect else job.rootdir
        self._root = Path(root)
        self._import_memory = ImportMemory(self._root)
        self._opened = OpenedFiles(job)
        if job.watches_files:
            self._opened.watch()
        pytest_options.RankPdb.exchange = self.exchange
        pytest_options.RankPdb.rank, pytest_options.RankPdb.no_terminal = (
            world.rank,
            job.no_terminal,
        )

    # These fixtures back the public ones in `plugin.fixtures`, and the built-in workloads.

    @pytest.fixture
    def _recbench_state(self, request: pytest.FixtureRequest) -> "TestState":
        from pytest_recbench.rank.state import TestState

        values = {**explicit_settings(request.node), "world_size": self.world.size}
        usage = SettingsUsage(complete(values, self.world.device.kind))
        assert self._setup_cost is not None
        self._state = TestState(
            self.world,
            self,
            usage,
            self._root,
            self._setup_cost,
            self._sandbox,
            self._threads_before,
            own_criteria(request.node),
        )
        return self._state

    @pytest.fixture
    def _recbench_recbench(self, _recbench_state: "TestState") -> object:
        from pytest_recbench.rank.benchmark import Recbench

        return Recbench(_recbench_state)

    @pytest.fixture(scope="session")
    @staticmethod  # pytest warns of instance methods with a wider scope than a function's.
    def _recbench_process_group(pytestconfig: pytest.Config) -> object:
        plugins = pytestconfig.pluginmanager.get_plugins()
        return next(one for one in plugins if isinstance(one, RankPlugin)).world.group

    @pytest.fixture
    def _recbench_torchrec(self) -> None:
        import_or_diagnose("torchrec")
        self.world.before_test()

    @pytest.fixture
    def _recbench_shared_tmp_path(self) -> Path:
        return self._sharing.folder(f"test{self._tests_begun}")

    def exchange(self, message: messages.Message) -> messages.Message:
        """Send a message and return the next command. `Abandon` skips the test; `Stop` exits."""
        asked = time.monotonic()
        self.tell_credentials()
        command = self._next_command(message)
        if self._setup_cost:
            self._setup_cost.leave_out(time.monotonic() - asked)
        if isinstance(command, Abandon):
            self._abandoned = True
            pytest.skip("other processes will take it from here")
        if isinstance(command, messages.Stop):
            self._stopping = True
            pytest.exit("stopped by the controller", returncode=0)
        return command

    def tell_credentials(self) -> None:
        # Send them only over a local connection, since one between hosts is not encrypted.
        if self._channel.is_local and (new := redaction.take_new()):
            self._send(messages.Credentials(values=new))

    def _next_command(self, message: messages.Message) -> messages.Message:
        """Send a message and return the next command. Answer `ListImports` and `Settle` here."""
        while True:
            self._send(message)
            try:
                command = self._channel.receive(timeout=None)
            except ChannelError:
                return messages.Stop()  # The controller is gone, or the launcher is ending us.
            match command:
                case messages.ListImports():
                    project = Path(self._job.project)
                    message = imports.list_imports(project, self._job.redirect, self._files_read)
                    if command.of_this_test:
                        self._opened.add_to(message, self._test_file)
                case messages.Settle():
                    self.world.settle()
                    # NCCL holds the tensors of a collective until it has begun another.
                    timed, following = self._next_is_timed, self._following
                    message = messages.Settle(
                        needs_fresh_process=timed and self._leftovers.exceed_limit_for(following)
                    )
                case _:
                    return command

    def _send(self, message: messages.Message) -> None:
        with contextlib.suppress(ChannelError):  # The next `receive` notices.
            self._channel.send(message, timeout=None)

    def pytest_addhooks(self, pluginmanager: pytest.PytestPluginManager) -> None:
        # Register this copy under the entry point's name: the reference's environment may have no
        # copy of the plugin, or an older one.
        pluginmanager.register(entry, "recbench")
        pluginmanager.register(importlib.import_module(_WORKLOADS), "recbench-workloads")

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        config = yield
        config.option.debug = None  # Otherwise pytest would truncate the controller's debug log.
        return config

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.stash[ON_RANK] = True
        config.pluginmanager.register(self._recorder)
        self._debug_failures = config.getoption("usepdb", False) and not self._job.no_terminal
        trace = config.getoption("trace", False) and self.world.rank == 0
        kept = listing.selection_options(config) if self._job.list_paths else {}
        pytest_options.switch_off_options(config, {**self._job.options, **kept, "trace": trace})
        paths = self._job.list_paths or self._job.files.values()
        config.args = [path for path in paths if Path(path).exists()]
        if config.inipath:
            self._files_read.add(str(config.inipath))
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        pytest_options.switch_off_plugins(session.config)

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)  # the rank's own terminal output is switched off

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        error = excinfo.value
        if not isinstance(error, pytest.exit.Exception):
            # Ranks never receive the user's Ctrl-C, so die by the signal and fail the test.
            traceback.print_exception(error)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        elif not self._stopping:
            self._send(messages.Exited(reason=bounded(error.msg), returncode=error.returncode))

    def _controller_node_id(self, node: pytest.Item | pytest.Collector) -> str:
        """Return the id that the controller has for this node.

        Outside the root directory, ids depend on pytest's arguments, which differ on a rank.
        """
        file, separator, name = node.nodeid.partition("::")
        return self._file_ids.get(str(node.path), file) + separator + name

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._send(messages.Importing(file=self._controller_node_id(collector).partition("::")[0]))

    def pytest_plugin_registered(self, plugin: object) -> None:
        if not self.collected:
            file = vars(plugin).get("__file__", "") if isinstance(plugin, ModuleType) else ""
            self._import_memory.charge(file if file.endswith("/conftest.py") else None)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        self._import_memory.charge(None)
        report = yield
        if isinstance(collector, pytest.Module):
            self._import_memory.charge(str(collector.path))
        if not report.passed:
            redact_values(report)
            text = Scrubber(None).traceback(bounded(report.longreprtext))
            self._errors[self._controller_node_id(collector)] = text
        if report.failed:
            self._broken.append(self._controller_node_id(collector))
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {self._controller_node_id(item): item for item in self._items}
        self.collected = self._opened.tests_have_begun = True
        self._import_memory.stop()
        self._files_read |= set(map(str, configs_read(session.config)))
        self._clean_states["session"] = self._leaked.global_state()
        self.world.note_idle_memory()
        self._leftovers.note_idle()
        selected = session.items if self._job.list_paths else []
        benchmarks = listing.benchmarks({self._controller_node_id(item): item for item in selected})
        reply: messages.Message = messages.Collected(
            ids=list(items), errors=self._errors, broken=self._broken, benchmarks=benchmarks
        )
        while isinstance(command := self._next_command(reply), messages.Setup):
            reply = self._run(items[command.id], items.get(command.next_id or ""))
        gc.freeze()  # Avoid the needless garbage collections that pytest runs as it exits.
        return True  # With pytest.exit instead, pytest-cov would not save its data.

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> messages.PhaseDone:
        """Run one test, and return its teardown's report with whether the rank can be reused."""
        from pytest_recbench.rank.instruments.compilation import has_compiled
        from pytest_recbench.rank.setup_cost import SetupCost

        self._tests_begun += 1
        self._test_file, self._following = item.path, following
        self._abandoned = False
        self._threads_before = host.thread_switches()
        self._setup_cost = SetupCost(self._root, item.path, self._import_memory)
        self._is_benchmark = "recbench" in getattr(item, "fixturenames", ())
        self.world.before_test()
        # The test that was announced as the next one may have been skipped by the controller.
        pytest_internals.tear_down_other_scopes(item)
        self._setup_cost.earlier_fixtures = lambda: self._leftovers.fixture_time(item)
        if self._tests_begun > 1:
            self._setup_cost.reused = True
            self._setup_cost.leftover_memory = self._leftovers.memory(item)
        is_graphed = explicit_settings(item).get("cuda_graph")
        with self.world.device.capture_stream() if is_graphed else contextlib.nullcontext():
            # Through this hook, since its wrappers set up assertion diffs and warning filters.
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        self._setup_cost.end()
        self._leftovers.end_test()
        self._state = None
        if reporter := item.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.stats.clear()
        if not self._last_test:
            self.world.release_memory()
        if self._next_is_timed:
            self._leftovers.clear_away()
        if following is None or following.path != item.path:
            self._clean_states.pop("module", None)
        leaked_state = self._leaked
        clean = leaked_state.global_state() in self._clean_states.values() and self.world.reusable
        return self._last_phase.model_copy(
            update={
                "warnings": self._recorder.take_warnings(),
                "reusable": clean and not (has_compiled() or leaked_state.sent_point_to_point),
                "collectives_issued": leaked_state.collectives_issued(),
            }
        )

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            if self._state:
                self._state.after_body.close()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, Any, Any]:
        if fixturedef.scope == "function":
            assert self._setup_cost is not None
            if self._is_benchmark:
                self._setup_cost.note_earlier_tensors()
            return (yield)
        with self._leftovers.setting_up(fixturedef):
            value = yield
        # State that a wider-scoped fixture sets is no leak while that scope lasts.
        scope = "module" if fixturedef.scope in ("class", "module") else "session"
        self._clean_states[scope] = self._leaked.global_state()
        return value

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        error = self._recorder.error
        phase = self._recorder.phase_done(report)
        if phase is None:
            return
        if self._abandoned:
            # The test may have failed only for lack of a measurement. A real failure will recur.
            phase = messages.PhaseDone(outcome="passed")
        if self._debug_failures and phase.outcome == "failed" and error and error.__traceback__:
            pytest_options.post_mortem(error.__traceback__, phase.text or phase.summary)
        del error  # its frames hold the test's model
        if report.when == "teardown":
            self._last_phase = phase  # sent once the test's warnings are in
            return
        if report.when == "call" and self._state:
            phase.recorded = self._state.figures.take()
        command = self.exchange(phase)
        assert isinstance(command, messages.Proceed)
        self._last_test, self._next_is_timed = command.last, command.times_next
        if command.skip_call and report.passed:
            report.outcome = "skipped"  # pytest looks at this to decide on the call phase
