"""The links between the pages of the documentation."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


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


def test_a_missing_file_or_anchor_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# It's `here`\n\n[a](#its-here) [b](page.md#gone) ![c](gone.png)\n")
    assert broken_links(page) == ["page.md#gone", "gone.png"]


def test_the_readme_lists_every_page():
    listed = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert set(PAGES) - listed == {ROOT / "README.md"}
