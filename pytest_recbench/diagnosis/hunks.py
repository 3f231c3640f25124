"""Splitting a diff into hunks, grouping related ones, and choosing which to undo first."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import PurePath

from pytest_recbench.git import FileChange
from pytest_recbench.records.counts import Line

_WORD = re.compile(r"[^\W\d]\w*")


@dataclass(frozen=True, eq=False)
class Hunk:
    """Consecutive changed lines, or a whole file that was added, removed, or is not text."""

    path: str
    old_path: str
    start: int = 0
    """The number of lines before it in the new file."""
    old_start: int = 0
    removed: Sequence[str] = ()
    added: Sequence[str] = ()
    names: frozenset[str] = frozenset()
    """Its identifiers that the diff introduces to the changed files, or removes from them."""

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
    """Return the identifiers in these lines, ignoring `#` comments."""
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
    """Merge groups that share a name, such as an import and its use. One seldom runs alone."""
    hunks = [hunk for group in groups for hunk in group]
    users = defaultdict(list)
    for hunk in hunks:
        for name in hunk.names:
            users[name].append(hunk)
    return _components(hunks, [*groups, *users.values()])


def _components(hunks: Sequence[Hunk], links: Iterable[Sequence[Hunk]]) -> list[list[Hunk]]:
    """Return the connected components, keeping the order of the hunks."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import: a third of a second

    sets = DisjointSet(hunks)
    for first, *others in links:
        for other in others:
            sets.merge(first, other)
    components = defaultdict(list)
    for hunk in hunks:
        components[sets[hunk]].append(hunk)
    return list(components.values())


Hunks = frozenset[Hunk]


class Suspects:
    """A diff's hunks, ranked by how likely each is to have caused the regression.

    `leads` are the lines at which the cost rose, the strongest first. `read` are the files that the
    benchmark was seen to import or open.
    """

    def __init__(self, hunks: Sequence[Hunk], leads: Sequence[Line], read: Collection[str]) -> None:
        self.all = frozenset(hunks)
        self.likely = frozenset(one for one in hunks if one.path in read and not one.is_cosmetic)
        self._scores = {hunk: _score(hunk, leads) for hunk in hunks}
        ranked = sorted(
            hunks, key=lambda one: (one not in self.likely, one.is_cosmetic, -self._scores[one])
        )
        self._moves = joined_by_moves(ranked)

    def ranked(self, hunks: Hunks) -> list[Hunk]:
        return [hunk for group in self._moves for hunk in group if hunk in hunks]

    def likeliest(self, hunks: Hunks) -> Hunks:
        """Return the top-ranked of `hunks`, with any that a moved line ties to it."""
        return next(frozenset(group) for group in self._moves if group[0] in hunks)

    def parts(self, hunks: Hunks, *, guess: bool) -> Iterator[Hunks]:
        """Yield parts of `hunks` to undo. A later one is needed only if the earlier cannot run.

        With `guess`, the hunk that the leads point to goes first. Then come the likely hunks, a
        half, and ever smaller parts and their complements, as in delta debugging.
        """
        moves = [group for group in self._moves if group[0] in hunks]
        if guess and len(moves) > 1 and self._scores[moves[0][0]]:
            yield frozenset(moves[0])
        for groups in (joined_by_names(moves), moves):
            likely = [group for group in groups if group[0] in self.likely]
            if 0 < len(likely) < len(groups):
                yield _union(likely)
            size = len(groups)
            while size > 1:
                size = math.ceil(size / 2)
                for start in range(0, len(groups), size):
                    yield (part := _union(groups[start : start + size]))
                    yield hunks - part


def _union(groups: Sequence[Sequence[Hunk]]) -> Hunks:
    return frozenset(hunk for group in groups for hunk in group)


def _score(hunk: Hunk, leads: Sequence[Line]) -> float:
    """Score a hunk by its nearness to each lead, and by the identifiers that they share."""
    score = 0.0
    for position, lead in enumerate(leads, start=1):
        words = words_in([lead.code])
        closeness = len(words & hunk.words) / max(1, len(words | hunk.words))
        if lead.file == hunk.path:
            distance = max(0, hunk.line - lead.number, lead.number - hunk.start - len(hunk.added))
            closeness += 1 / (1 + (0 if hunk.is_whole_file else distance))
        score += closeness / position
    return score
