"""Listing a revision's benchmarks, so that a paired run can tell which are missing."""

from collections.abc import Mapping
from typing import Any

import pytest

from pytest_recbench.plugin.fixtures import our_fixtures
from pytest_recbench.plugin.markers import explicit_settings
from pytest_recbench.protocol.messages import Needs
from pytest_recbench.settings.vocabulary import Settings


def selection_options(config: pytest.Config) -> dict[str, Any]:
    """Return the values of `-k`, `-m` and `--deselect`, which only a listing rank keeps.

    Other ranks run whatever the controller asks for, and so have these switched off.
    """
    return {name: config.getoption(name) for name in ("keyword", "markexpr", "deselect")}


def benchmarks(items: Mapping[str, pytest.Item]) -> dict[str, Needs]:
    """Return the device, world size and timeout of each test that uses `recbench`, by test id."""
    found = {}
    for test_id, item in items.items():
        if "recbench" in our_fixtures(item):
            given = explicit_settings(item)
            found[test_id] = Needs(
                device=given.get("device"),
                world_size=given.get("world_size"),
                timeout=given.get("timeout", Settings().timeout),
            )
    return found
