"""Each side of a pair runs alone for a while. This judges whether their turns can be trusted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pytest_recbench.controller.trials.launch import DRAIN_STEPS, Launch
from pytest_recbench.gate.estimates import load_differs
from pytest_recbench.gate.stats.stalls import StallFindings, large_spikes
from pytest_recbench.gate.stats.turns import Turn, typical, typical_costs
from pytest_recbench.protocol.schedule import BLOCK_STEPS

_SHORTEST_SOLO = 0.5
_FEWEST_STEPS = 3 * BLOCK_STEPS
_DISAGREEMENT = math.log(1.2)
_ROUNDS = 3
"""The machine can make unpaired runs disagree with the turns, but seldom this often in a row."""


@dataclass(frozen=True)
class Solo:
    """A side's steps without a break, while the other side was stopped."""

    blocks: list[Turn]
    background: float
    data_wait: float

    @property
    def step_time(self) -> float:
        return typical([block.seconds / block.steps for block in self.blocks])


class SoloCheck:
    """For the first pair of launches, once they have taken their turns.

    `run` takes that many steps of one launch, while the other is stopped.
    """

    def __init__(
        self, pair: tuple[Launch, Launch], run: Callable[[Launch, int], Solo], limit: float
    ) -> None:
        """A run may take `limit` seconds."""
        self._pair, self._run = pair, run
        slowest = max(launch.step_time for launch in pair)
        self._affordable = max(1, int(limit / slowest))
        self._drain = min(self._affordable, max(DRAIN_STEPS, int(_SHORTEST_SOLO / slowest)))
        self._steps = self._drain
        self.solos: list[Solo] = []
        """The first run of each side that has had one."""

    @property
    def _has_background(self) -> bool:
        return any(launch.has_background for launch in self._pair)

    def run_ours(self, steps: int) -> None:
        """At least that many, if they are affordable."""
        self._steps = min(self._affordable, max(self._drain, steps))
        self.solos.append(self._run(self._pair[0], self._steps))

    def objection(self, stalls: StallFindings, tolerance: float) -> str | None:
        """Why the turns cannot be trusted, if they cannot. `stalls` are those of our side."""
        irregular = stalls.patterns or stalls.strays or stalls.is_open or stalls.growth
        plain = not (irregular or self._has_background)
        if plain and self._leaves_nothing_to_explain(tolerance):
            return None
        self.solos.append(self._run_control(briefly=plain))
        if reason := self._background_difference(tolerance):
            return reason
        return "run alone, they compare differently" if self._keeps_disagreeing() else None

    def _leaves_nothing_to_explain(self, tolerance: float) -> bool:
        """Whether our side is as fast alone as in turns, and in turns as fast as the control."""
        ours, theirs = (_usual_time(launch, launch.data.turns) for launch in self._pair)
        same_alone = abs(_slowing(self._pair[0], self.solos[0])) < _DISAGREEMENT / 2
        return same_alone and abs(ours / theirs - 1) < tolerance

    def _run_control(self, *, briefly: bool) -> Solo:
        """For as long as ours, unless a brief run agrees with the turns."""
        control, steps = self._pair[1], self._steps
        short = max(_FEWEST_STEPS, int(_SHORTEST_SOLO / control.step_time))
        if briefly and short < steps / 2:
            theirs = self._run(control, short)
            if abs(self._disagreement(self.solos[0], theirs)) < _DISAGREEMENT:
                return theirs
            steps -= short
        return self._run(control, steps)

    def _background_difference(self, tolerance: float) -> str | None:
        step = min(solo.step_time for solo in self.solos)
        # A loader that works in the step's own thread takes as long in turns as alone.
        for launch, solo in zip(self._pair, self.solos, strict=True):
            in_turns = typical_costs(launch.data.turns).get("data_wait", 0.0)
            if launch.has_background and solo.data_wait - 1.5 * in_turns > tolerance * step / 2:
                return "a loader that the step waits for would catch up in the other side's turn"
        if self._has_background and load_differs(*(solo.background / step for solo in self.solos)):
            return "one has more background work, which would slow both"
        return None

    def _keeps_disagreeing(self) -> bool:
        ours, theirs = self.solos
        direction = math.copysign(1, self._disagreement(ours, theirs))
        for _ in range(_ROUNDS - 1):
            if direction * self._disagreement(ours, theirs) < _DISAGREEMENT:
                return False
            theirs, ours = (self._run(launch, self._drain) for launch in reversed(self._pair))
        return direction * self._disagreement(ours, theirs) >= _DISAGREEMENT

    def _disagreement(self, ours: Solo, theirs: Solo) -> float:
        """How much worse our side compares alone than in turns."""
        return _slowing(self._pair[0], ours) - _slowing(self._pair[1], theirs)


def _slowing(launch: Launch, solo: Solo) -> float:
    """How much slower it is alone than in turns, as the logarithm of a ratio."""
    return math.log(_usual_time(launch, solo.blocks) / _usual_time(launch, launch.data.turns))


def _usual_time(launch: Launch, blocks: Sequence[Turn]) -> float:
    """Where a stall falls is chance, unless it is a wait for work in the background."""
    spikes = set() if launch.has_background else large_spikes(launch.data.series)
    calm = [block for block in blocks if spikes.isdisjoint(block.numbers)] or blocks
    return typical([block.seconds / block.steps for block in calm])
