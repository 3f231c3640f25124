"""Which hunks to undo first."""

import math
from collections.abc import Collection, Iterator, Sequence

from pytest_recbench.diagnosis.hunks import Hunk, joined_by_moves, joined_by_names, words_in
from pytest_recbench.records.counts import Line

Hunks = frozenset[Hunk]


class Suspects:
    """A diff's hunks, the likeliest cause first.

    `leads` are the lines at which the cost rose, the most telling first. `read` are the files
    that the benchmark was seen to import or open.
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
    """A hunk scores for lying near a lead, and for the words that the two have in common."""
    score = 0.0
    for place, lead in enumerate(leads, start=1):
        words = words_in([lead.code])
        closeness = len(words & hunk.words) / max(1, len(words | hunk.words))
        if lead.file == hunk.path:
            distance = max(0, hunk.line - lead.number, lead.number - hunk.start - len(hunk.added))
            closeness += 1 / (1 + (0 if hunk.is_whole_file else distance))
        score += closeness / place
    return score
