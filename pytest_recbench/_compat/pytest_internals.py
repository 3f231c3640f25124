"""Private parts of pytest and pytest-cov. Every pytest run imports this, so it stays light."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

import pytest


class GeneratedModule(pytest.Module):
    """A collector whose module is built by `make_module`, and not imported from its path."""

    def make_module(self) -> ModuleType:
        raise NotImplementedError

    def _getobj(self) -> ModuleType:
        return self.make_module()


def fixture_definitions(item: pytest.Item) -> Mapping[str, Sequence[pytest.FixtureDef[Any]]]:
    """The definitions of each fixture that the test needs, with overriding ones last."""
    info = getattr(item, "_fixtureinfo", None)
    if info is None:
        return {}
    return {name: info.name2fixturedefs.get(name, ()) for name in info.names_closure}


def fixture_value(item: pytest.Function, name: str) -> Any:
    """Set up a fixture for a running test that did not ask for it."""
    return item._request.getfixturevalue(name)


def tear_down_other_scopes(item: pytest.Item) -> None:
    """Finalise the classes, modules and packages that are set up and do not contain `item`."""
    item.session._setupstate.teardown_exact(item.parent)  # type: ignore[arg-type]


def has_option(parser: pytest.Parser, flag: str) -> bool:
    """Whether any plugin or conftest has added a command-line option such as `--gpus`."""
    groups = [*parser._groups, parser._anonymous]
    return any(flag in option.names() for group in groups for option in group.options)


def is_capturing(config: pytest.Config) -> bool:
    """Whether pytest's global capture is active, rather than absent or suspended."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    capture = manager._global_capturing if manager else None
    return bool(capture and capture.is_started())


def redirect_terminal(config: pytest.Config, file: TextIO) -> None:
    """Send all that the terminal reporter writes to `file`."""
    config.get_terminal_writer()._file = file


def filter_debug_log(config: pytest.Config, clean: Callable[[str], str]) -> None:
    """Pass what `--debug` has written, and all that it writes from now on, through `clean`."""
    file = config.trace.root._writer.__self__  # type: ignore[union-attr]
    file.flush()
    if (path := Path(file.name)).is_file():
        written = path.read_text(file.encoding)
        file.seek(0)
        file.truncate()
        file.write(clean(written))
    config.trace.root.setwriter(lambda text: file.write(clean(text)))


def subtest_context(serialized_report: Mapping[str, Any]) -> str:
    """The message and parameters that tell one subtest of a test from the others."""
    return str(serialized_report.get("_subtest.context"))


def keyword_matcher(keywords: str) -> Callable[[str], bool]:
    """Parse a `-k` expression into a predicate on test ids.

    The type of the exception for a malformed one differs between pytest's releases.
    """
    from _pytest.mark.expression import Expression

    expression = Expression.compile(keywords)
    return lambda test_id: expression.evaluate(lambda word, /, **_: word.lower() in test_id.lower())


def coverage_data_file(config: pytest.Config) -> str | None:
    """Where pytest-cov stores its data, if it is measuring this run."""
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    return str(controller.cov.config.data_file) if controller else None


def skip_at_the_test(reason: str) -> BaseException:
    """Return a skip exception that is reported at the test's line, and not where it is raised."""
    return pytest.skip.Exception(reason, _use_item_location=True)
