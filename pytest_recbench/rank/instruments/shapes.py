"""The shapes of a step's tensors, each noted where an operator first takes it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from pytest_recbench.rank.instruments.places import Place, Places
from pytest_recbench.records.counts import Site

_MOST_SHAPES = 200


class FirstShapes:
    """A changed shape spreads through the step, and its first appearance is nearest the cause."""

    def __init__(self) -> None:
        self._seen: set[torch.Size] = set()
        self._by_line: dict[Place, dict[str, str]] = defaultdict(dict)

    def note(self, line: Place, operator: str, arguments: Mapping[str, object]) -> None:
        for name, value in arguments.items():
            is_array = isinstance(value, torch.Tensor) and not value.is_nested and value.dim()
            if is_array and len(self._seen) < _MOST_SHAPES:
                assert isinstance(value, torch.Tensor)
                if value.shape not in self._seen:
                    self._seen.add(value.shape)
                    label = f"{'input' if name == 'self' else name} of {operator}"
                    self._by_line[line].setdefault(label, " × ".join(map(str, value.shape)))

    def add_to(self, sites: Sequence[Site], places: Places) -> None:
        by_line = {places.line(place): shapes for place, shapes in self._by_line.items()}
        for site in sites:
            site.shapes = by_line.get(site.line, {})
