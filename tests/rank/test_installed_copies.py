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


@pytest.mark.parametrize(
    ("tracked", "is_copy"), [(["__init__.py", "model.py"], True), (["__init__.py"], False)]
)
def test_a_stale_build_is_a_copy_and_a_namesake_is_not(tmp_path, monkeypatch, tracked, is_copy):
    source, installed = tmp_path / "tree/src/shop", tmp_path / "site-packages/shop"
    for folder in (source, installed):
        folder.mkdir(parents=True)
    for name in tracked:
        (source / name).write_text("new = 1")
    for name in ("__init__.py", "model.py", "_version.py"):
        (installed / name).write_text("old = 1")
        module = types.ModuleType(name)
        module.__file__ = str(installed / name)
        monkeypatch.setitem(sys.modules, f"copy{name}", module)
    assert bool(installed_copies(tmp_path / "project", tmp_path / "tree")) == is_copy
