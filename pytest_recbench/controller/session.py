"""The controller's pytest hooks, which give each distributed test a proxy and stop the ranks."""

import contextlib
import logging
import sys
from collections.abc import Generator, Iterator
from itertools import pairwise
from typing import Any

import pytest

from pytest_recbench import redaction
from pytest_recbench._compat.pytest_internals import filter_debug_log
from pytest_recbench.controller import completeness, other_plugins, rank_manager, variants
from pytest_recbench.controller.collection import Collection
from pytest_recbench.controller.completeness import RunPlan, reference_only_benchmarks
from pytest_recbench.controller.output import disable_pdb_for
from pytest_recbench.controller.progress import Progress
from pytest_recbench.controller.proxy import Proxy, Services, consecutive_benchmarks
from pytest_recbench.controller.references import renamed
from pytest_recbench.controller.results import CollectionSummary
from pytest_recbench.controller.run_options import read_options
from pytest_recbench.controller.runner import BenchmarkRunner, as_argument
from pytest_recbench.controller.summary import Summary
from pytest_recbench.controller.variants import variant_sets
from pytest_recbench.errors import RecbenchError
from pytest_recbench.ids import file_of
from pytest_recbench.plugin.fixtures import (
    COMMUNICATION_FIXTURES,
    MODEL_FIXTURES,
    is_distributed,
    our_fixtures,
)
from pytest_recbench.plugin.markers import explicit_settings, run_settings
from pytest_recbench.protocol import channel
from pytest_recbench.protocol.launching import SandboxSpec
from pytest_recbench.records.platform import CPU, DeviceKind
from pytest_recbench.settings.vocabulary import complete

_NOT_REPEATED = ("keyword", "deselect", "lf", "stepwise")
"""pytest's options that select tests, and that a suggested update command does not repeat."""


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except RecbenchError as error:
        raise pytest.UsageError(f"recbench: {error}") from None


def _log_protocol(config: pytest.Config) -> None:
    """Log the messages to and from ranks in pytest's `--debug` file, among its hook calls."""
    trace = config.trace.root.get("recbench")
    filter_debug_log(config, redaction.redact)

    class Tracing(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            trace(self.format(record))

    handler = Tracing()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    channel.LOG.addHandler(handler)
    config.add_cleanup(lambda: channel.LOG.removeHandler(handler))


class Controller:
    """The plugin that runs distributed tests from the user's pytest.

    It is made when an option or a collected test first calls for it. After collection it `adopt`s
    the distributed tests by giving each a `Proxy`, and has the hosts start importing. While they
    run, it attaches each test's conclusion to its last report, for the `Summary`. It stops the
    ranks when the last test has ended.
    """

    def __init__(self, config: pytest.Config, collection: Collection) -> None:
        redaction.learn_variables()
        with _as_usage_error():
            self._options = options = read_options(config)
            self._overrides = run_settings(config).overrides
        self._config = config
        self._collection = collection
        self._proxies: dict[pytest.Item, Proxy] = {}
        self._elsewhere: dict[str, DeviceKind] = {}
        if config.option.debug:
            _log_protocol(config)
        config.pluginmanager.register(rank_manager, "recbench-hosts")
        progress = Progress(config)
        with _as_usage_error():
            self._ranks = rank_manager.RankManager(config, options, progress)
        self._benchmarks: list[pytest.Item] = []
        """Every collected benchmark, selected or not."""
        self._runner = BenchmarkRunner(config, options, self._ranks, progress)
        self._services = Services(options, self._ranks, self._runner, progress)
        self.summary = Summary(config, options, self._update_command, self._ranks.time_breakdown)
        config.add_cleanup(self._ranks.close)
        config.pluginmanager.register(self, "recbench-controller")
        config.pluginmanager.register(self.summary, "recbench-summary")
        config.pluginmanager.register(other_plugins, "recbench-timeout")
        disable_pdb_for(config, self._proxies)

    def _update_command(self, ids: list[str]) -> str:
        """Return the command that updates only these benchmarks, naming whole files if it can."""
        narrowed = any(self._config.getoption(name, None) for name in _NOT_REPEATED)
        # What a conftest or `-m` has deselected, the command deselects again.
        selected = self._collection.ids - (set() if narrowed else self._collection.deselected)
        others = set(map(file_of, selected - set(ids)))
        whole = set(filter(self._collection.knows_all_tests_of, set(map(file_of, ids)) - others))
        paths = {file_of(item.nodeid): item.path for item in self._proxies}
        arguments = []
        for target in dict.fromkeys(file_of(id_) if file_of(id_) in whole else id_ for id_ in ids):
            path = paths.get(file_of(target), self._config.rootpath / file_of(target))
            arguments.append(as_argument(self._config, path, target))
        return self._runner.update_command(arguments)

    @property
    def _will_run(self) -> bool:
        return not (self._config.option.collectonly or self._options.under_xdist)

    def prepare_early(self) -> None:
        """Load the baselines and start the launchers, before collection."""
        with _as_usage_error():
            if self._options.policy.updating and not hasattr(self._config, "workerinput"):
                self.summary.remarks += self._runner.store.resolve_conflicts()
            # A damaged file stops the run before any work is done.
            _ = self._runner.baselines, self._runner.changed_baselines
            if self._will_run:
                self._ranks.warm_up()

    def before_selection(self, items: list[pytest.Item]) -> None:
        """Record the benchmarks, before `-k`, `-m` or other plugins deselect any."""
        for item in items:
            if "recbench" in our_fixtures(item):
                self._benchmarks.append(item)
                other_plugins.announce(item)

    def adopt(self, items: list[pytest.Item]) -> None:
        """Give each distributed test a proxy, and deselect those for another kind of device."""
        devices, elsewhere = self._options.devices, set()
        with _as_usage_error():
            if only := self._config.option.recbench_only:
                items[:] = [item for item in items if item.nodeid == only]
            for item in filter(is_distributed, items):
                values = {"world_size": devices.count, **explicit_settings(item)}
                settings = complete(values, values.get("device", devices.kind))
                if settings.device not in (devices.kind, CPU.name):
                    elsewhere.add(item)
                    self._elsewhere[item.nodeid] = settings.device
                else:
                    self._proxies[item] = Proxy(item, settings, self._services)
                    self._proxies[item].install()
        if elsewhere:
            self._config.hook.pytest_deselected(items=[i for i in items if i in elsewhere])
            items[:] = [item for item in items if item not in elsewhere]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        items = [item for item in session.items if item in self._proxies]
        for item, following in pairwise(items):
            self._proxies[item].following = self._proxies[following]
        if items:
            timeouts = {item: self._proxies[item].settings.timeout for item in items}
            self._ranks.expect(
                timeouts, _modules_needed({one: self._proxies[one] for one in items})
            )
        with _as_usage_error():
            self._runner.follow_renames([item.nodeid for item in self._benchmarks])
            self.summary.run_results.collection_summary = collection_summary = (
                self._collection_summary(items)
            )
        rankings = collection_summary.variant_sets if self._times_variants else []
        self._services.progress.expect(len(items) + sum(map(variants.length_in_tests, rankings)))
        if items:
            if files := self._ranks.current_tests.files:
                self.summary.remarks.append(
                    f"both sides ran today's {', '.join(files)}, so no change there was compared; "
                    "what the revision lacks in the benchmarks' folders is today's too"
                )
            if self._will_run:
                self._ranks.warm_up()
                for stretch in consecutive_benchmarks(self._config, session.items, self._proxies):
                    for index, proxy in enumerate(stretch):
                        proxy.sharing = stretch[index:]

    def _plan(self) -> RunPlan:
        overridden_ini = self._config.option.override_ini or ()
        return RunPlan(
            self._collection,
            self._options.devices,
            shapes={proxy.id: proxy.shape for proxy in self._proxies.values()},
            pinned={
                item.nodeid
                for item, proxy in self._proxies.items()
                if explicit_settings(item).keys() & {"device", "world_size"}
                or proxy.chooses_its_ranks
            },
            elsewhere=self._elsewhere,
            sweeps_overridden=bool(self._overrides)
            or any(one.startswith("recbench_settings") for one in overridden_ini),
        )

    def _collection_summary(self, items: list[pytest.Item]) -> CollectionSummary:
        config, baselines = self._config, self._runner.baselines
        stored = {test_id for file in baselines for test_id in file.benchmarks}
        collected = set(map(file_of, self._collection.ids))
        other_root = completeness.other_root(config, self._options, stored, collected)
        if other_root and self._options.prune:
            raise RecbenchError(f"--recbench-prune is refused: {other_root}")
        notes = list(filter(None, [completeness.root_moved_by_option(config), other_root]))
        expected = list(self._plan().expected_from(baselines))
        selected = {item: self._proxies[item].settings for item in items}
        sets, unranked = variant_sets(selected, self._benchmarks)
        return CollectionSummary(
            planned=[item.nodeid for item in items],
            deselected=sorted(self._collection.deselected),
            expected=expected,
            variant_sets=sets,
            notes=[*notes, *unranked],
        )

    def pytest_report_collectionfinish(self) -> list[str]:
        if not self._proxies:
            return []
        pairing = self._options.pairing
        against = f", paired with {pairing.compared_with}" if pairing else ""
        only_commands = all(proxy.chooses_its_ranks for proxy in self._proxies.values())
        devices = "each command starts its own ranks" if only_commands else self._options.devices
        lines = [f"{devices}{against}", *self._ranks.pool.instructions()]
        return [f"recbench: {line}" for line in lines]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, Any, Any]:
        # An xdist worker learns its tests one by one.
        if (proxy := self._proxies.get(item)) and self._options.under_xdist:
            proxy.following = self._proxies.get(nextitem) if nextitem else None
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if proxy := self._proxies.get(item):
            proxy.phases.note_report(report)
            if call.when == "teardown":
                conclusion = proxy.conclude()
                # Plain data on the report is what xdist carries to the main process.
                report.recbench = conclusion.model_dump(mode="json")  # type: ignore[attr-defined]
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            outcome = yield
            self._rank_variants()
            self._find_reference_only()
            return outcome
        finally:
            # Within the loop's other wrappers, so that pytest-cov finds the ranks' data.
            self.summary.remarks += self._ranks.stop_ranks()

    @property
    def _times_variants(self) -> bool:
        """Whether this run times variants against each other.

        A bisection does not, as it concerns one test. Nor does a simulation, which ranks
        predictions.
        """
        option = self._config.option
        policy = self._options.policy
        untimed = policy.mode == "counters" or policy.updating or option.recbench_simulate
        return self._will_run and not (untimed or option.recbench_revision)

    def _rank_variants(self) -> None:
        if self._times_variants and self.summary.run_results.collection_summary.variant_sets:
            self.summary.save()
            self.summary.remarks += self._ranks.stop_ranks()
            proxies = {proxy.id: proxy for proxy in self._proxies.values()}
            given = self._config.option.recbench_set or []
            is_asked_for = any(one.partition("=")[0].strip() == "versus" for one in given)
            run_results = self.summary.run_results
            variants.time_variant_sets(
                proxies, run_results, self._services, is_asked_for=is_asked_for
            )

    def _find_reference_only(self) -> None:
        """In a paired run, record the benchmarks that the reference has and this run lacks."""
        config, run_results = self._config, self.summary.run_results
        # A bisection asks about one metric of the tests that both of its commits have.
        is_a_check = not (config.option.collectonly or config.option.recbench_revision)
        if not (self._options.pairing and is_a_check) or hasattr(config, "workerinput"):
            return
        self.summary.remarks += self._ranks.stop_ranks()
        settled = {*run_results.failed, *(result.id for result in run_results.results)}
        present = settled | self._collection.deselected
        settled |= {renamed(test_id, self._runner.former_names) for test_id in present}
        side = self._ranks.listing_side(self._collection.target_paths())
        writes = {path for proxy in self._proxies.values() for path in proxy.settings.writes}
        # `writes: [/]` lets a revision run on a machine that cannot protect the files.
        sandbox = SandboxSpec(writes=tuple(writes & {"/"}))
        run_results.reference_only = reference_only_benchmarks(side, self._plan(), settled, sandbox)
        for test_id in run_results.reference_only:
            if allowance := self._runner.removal_of(test_id):
                run_results.allowances.append(allowance)


def _modules_needed(items: dict[pytest.Item, Proxy]) -> list[str]:
    """Return the modules that launchers should import for these tests before forking ranks."""
    used = {name for item in items for name in our_fixtures(item)}
    if used & (MODEL_FIXTURES - {"shard"}):
        return rank_manager.BUILT_IN
    if "shard" in used or "torchrec" in sys.modules:
        return rank_manager.TORCHREC
    if all(
        proxy.chooses_its_ranks or our_fixtures(item) & COMMUNICATION_FIXTURES
        for item, proxy in items.items()
    ):
        return rank_manager.COMMUNICATING
    return rank_manager.MEASURING if "recbench" in used else rank_manager.TORCH
