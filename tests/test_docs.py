"""The documentation's links, generated tables and examples."""

import os
import re
import runpy
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"<!-- (file|run):? ?(\S*) -->\n```(\w+)\n(.*?)```", re.DOTALL)


@cache
def tokens(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text())


def links(page: Path) -> Iterator[str]:
    for block in tokens(page):
        for token in block.children or []:
            if target := token.attrGet("href") or token.attrGet("src"):
                yield str(target)


def anchors(page: Path) -> set[str]:
    """Those written as HTML, and those that GitHub makes of the headings."""
    found = set(re.findall(r'<a id="([^"]+)"', page.read_text()))
    for index, token in enumerate(tokens(page)):
        if token.type == "heading_open":
            heading = tokens(page)[index + 1].content
            found.add(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"))
    return found


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and url.fragment not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_the_readme_lists_every_page():
    listed = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def test_the_reference_has_the_tables_that_the_code_gives():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    page = script["PAGE"].read_text()
    assert {found[2] for found in script["BLOCK"].finditer(page)} == script["TABLES"].keys()
    assert page == script["updated"](page), "run python scripts/reference.py"


def test_the_validation_has_a_place_for_each_study(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(str(ROOT / "scripts/validate.py"))
    page = script["PAGE"].read_text()
    assert {found[2] for found in script["BLOCK"].finditer(page)} == script["STUDIES"].keys()


@pytest.mark.parametrize("name", ["guide.md", "benchmarks.md"])
def test_the_examples_do_what_the_page_says(project, name):
    """A comment above a block of code says to save it as a file, or to run it."""
    project.git("init")
    project.write(".gitignore", "stdout\nstderr\n")
    project.environment |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTEST_ADDOPTS": "-p recbench --recbench-gate=counters",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **{
            f"GIT_{who}_{what}": "x"
            for who in ("AUTHOR", "COMMITTER")
            for what in ("NAME", "EMAIL")
        },
    }
    blocks = EXAMPLE.findall((ROOT / "docs" / name).read_text())
    assert any(action == "run" for action, *_ in blocks)
    for action, detail, language, code in blocks:
        if action == "file":
            project.write(detail, code)
            continue
        runner = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        status, output = project.execute(*runner, code)
        assert status == (1 if detail == "fails" else 0)
        assert ("cause: train.py:12" in output) == (detail == "fails")
