"""Telling the project's own package, installed from a wheel, from other people's."""

import sys
import types

import pytest

from pytest_recbench.rank.imports import installed_copies


@pytest.mark.parametrize(
    ("source", "installed", "named"),
    [
        ("python/mono/{}", "mono/{}", ["mono"]),
        ("src/acme/ranker/{}", "acme/ranker/{}", ["acme.ranker"]),
        ("src/acme/ranker/{}", "acme/common/{}", []),
        ("shop/{}", "shop/{}", ["shop"]),
        ("app/vendored/{}", "vendored/{}", []),
    ],
)
def test_a_copy_is_found_whatever_the_layout(tmp_path, monkeypatch, source, installed, named):
    def create(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return str(path)

    create(tmp_path / "tree/app/__init__.py")
    for name in ("__init__.py", "model.py"):
        create(tmp_path / "tree" / source.format(name))
        module = types.ModuleType(name)
        module.__file__ = create(tmp_path / "site-packages" / installed.format(name))
        monkeypatch.setitem(sys.modules, f"copy{name}", module)
    found = installed_copies(tmp_path / "project", tmp_path / "tree")
    assert [line.split()[0] for line in found] == named
