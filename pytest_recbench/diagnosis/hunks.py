"""The hunks of a diff, and which of them belong together."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import PurePath

from pytest_recbench.git import FileChange

_WORD = re.compile(r"[^\W\d]\w*")


@dataclass(frozen=True, eq=False)
class Hunk:
    """Consecutive changed lines, or a whole file that was added, removed, or is not text."""

    path: str
    old_path: str
    start: int = 0
    """The number of lines before it."""
    old_start: int = 0
    removed: Sequence[str] = ()
    added: Sequence[str] = ()
    names: frozenset[str] = frozenset()
    """Those of its words that the changed files have only before, or only after, the diff."""

    @property
    def line(self) -> int:
        return self.start + 1

    @property
    def is_whole_file(self) -> bool:
        return not (self.removed or self.added)

    @cached_property
    def is_cosmetic(self) -> bool:
        """Whether it seems to change only comments and blank lines."""
        return not self.is_whole_file and _code(self.removed) == _code(self.added)

    @cached_property
    def words(self) -> set[str]:
        return words_in([*self.removed, *self.added])


def words_in(lines: Iterable[str]) -> set[str]:
    return set(_WORD.findall("\n".join(_code(lines))))


def _code(lines: Iterable[str]) -> list[str]:
    return [code for line in lines if (code := line.partition("#")[0].rstrip())]


def read_hunks(files: Sequence[FileChange]) -> list[Hunk]:
    lines = [line for file in files for line in file.lines]
    before, after = (words_in(one[1:] for one in lines if one[:1] != sign) for sign in "+-")
    one_sided = before ^ after
    return [hunk for file in files for hunk in _hunks_of(file, one_sided)]


def _hunks_of(file: FileChange, one_sided: set[str]) -> Iterator[Hunk]:
    if not file.lines:
        yield Hunk(file.path, file.old_path, names=frozenset([PurePath(file.path).stem]))
    start = old_start = 0
    for is_changed, group in groupby(file.lines, lambda line: line.startswith(("+", "-"))):
        lines = list(group)
        removed, added = ([one[1:] for one in lines if one[:1] != sign] for sign in "+-")
        if is_changed:
            names = frozenset(words_in([*removed, *added]) & one_sided)
            yield Hunk(file.path, file.old_path, start, old_start, removed, added, names)
        start, old_start = start + len(added), old_start + len(removed)


def joined_by_moves(hunks: Sequence[Hunk]) -> list[list[Hunk]]:
    """Group the hunks between which a line has moved. Undoing one alone would drop its work."""
    sources: dict[str, list[Hunk]] = defaultdict(list)
    targets: dict[str, list[Hunk]] = defaultdict(list)
    for hunk in hunks:
        for places, lines in ((sources, hunk.removed), (targets, hunk.added)):
            for line in _code(lines):
                places[line.strip()].append(hunk)
    moves = [
        [*sources[line], *targets[line]]
        for line in sources
        if len(sources[line]) == len(targets[line]) == 1 and len(words_in([line])) > 1
    ]
    return _components(hunks, moves)


def joined_by_names(groups: Sequence[Sequence[Hunk]]) -> list[list[Hunk]]:
    """Merge the groups that share a name, as an import and its use do. They seldom run apart."""
    hunks = [hunk for group in groups for hunk in group]
    users = defaultdict(list)
    for hunk in hunks:
        for name in hunk.names:
            users[name].append(hunk)
    return _components(hunks, [*groups, *users.values()])


def _components(hunks: Sequence[Hunk], links: Iterable[Sequence[Hunk]]) -> list[list[Hunk]]:
    """Return the connected components, keeping the order of the hunks."""
    from scipy.cluster.hierarchy import DisjointSet  # a third of a second

    sets = DisjointSet(hunks)
    for first, *others in links:
        for other in others:
            sets.merge(first, other)
    components = defaultdict(list)
    for hunk in hunks:
        components[sets[hunk]].append(hunk)
    return list(components.values())
