"""A pytest plugin that reads what the cases declare, where pytest-recbench is not loaded."""

import dataclasses
import json
from pathlib import Path

from scoring.cases import Case


def pytest_addoption(parser):
    parser.addoption("--list-cases", type=Path, help="write the selected cases to this file")


def pytest_configure(config):
    config.addinivalue_line("markers", "recbench: the settings of a benchmark")


def pytest_collection_finish(session):
    if path := session.config.getoption("--list-cases"):
        path.write_text(json.dumps([dataclasses.asdict(_case(item)) for item in session.items]))


def _case(item):
    return Case(
        id=item.nodeid,
        own_run=item.get_closest_marker("own_run") is not None,
        optional=item.get_closest_marker("optional") is not None,
    )
