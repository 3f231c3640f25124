"""The plugin's entry point. The rest is imported only when a test or an option calls for it."""

import pkgutil
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_recbench.plugin import fixtures, hookspecs, options
from pytest_recbench.plugin.fixtures import is_distributed

# The controller is a plugin that builds on this one. It is loaded by name, and never on a rank.
_ACTIVATOR = "pytest_recbench.controller.activation:Activator"


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None]:
    yield
    options.add_gpus_shorthand(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "recbench(**settings): run the test on every rank of a process group. "
        "A list of values makes one test of each.",
    )
    config.pluginmanager.register(fixtures, "recbench-fixtures")
    config.pluginmanager.register(_MaskedIds(), "recbench-ids")
    if fixtures.ON_RANK not in config.stash:
        config.pluginmanager.register(
            pkgutil.resolve_name(_ACTIVATOR)(config), "recbench-activator"
        )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    by_name = file_path.name.startswith("bench_")
    if file_path.suffix in (".yaml", ".yml", ".json") and (
        by_name or parent.session.isinitpath(file_path)
    ):
        from pytest_recbench.plugin.config_files import ConfigBenchmark, is_config

        if by_name or is_config(file_path):
            return ConfigBenchmark.from_parent(parent, path=file_path)
    return None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if is_distributed(metafunc.definition):
        from pytest_recbench.plugin.markers import parametrize_sweeps

        parametrize_sweeps(metafunc)


class _MaskedIds:
    """Keeps credentials out of the ids of distributed tests, under which baselines are stored."""

    _is_distributed = False

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> Generator[None]:
        self._is_distributed = is_distributed(metafunc.definition)
        yield

    def pytest_make_parametrize_id(self, val: object, argname: str) -> str | None:
        if not (self._is_distributed and isinstance(val, str)):
            return None
        from pytest_recbench.redaction import masked_data

        masked: str = masked_data(val, argname)
        return None if masked == val else masked
