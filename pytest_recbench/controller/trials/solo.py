"""Each side of a pair runs alone for a while. This judges whether their turns can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.estimates import load_differs
from pytest_recbench.gate.stats.stalls import large_spikes
from pytest_recbench.gate.stats.turns import Turn, typical, typical_costs


@dataclass(frozen=True)
class Solo:
    """A side's steps without a break, while the other side was stopped."""

    blocks: list[Turn]
    background: float
    data_wait: float

    @property
    def step_time(self) -> float:
        return typical([block.seconds / block.steps for block in self.blocks])


def background_difference(
    pair: Sequence[Launch], solos: Sequence[Solo], tolerance: float
) -> str | None:
    """Why work beside the steps would make turns unfair, if it would."""
    step = min(solo.step_time for solo in solos)
    # A loader that works in the step's own thread takes as long in turns as alone.
    for launch, solo in zip(pair, solos, strict=True):
        in_turns = typical_costs(launch.data.turns).get("data_wait", 0.0)
        if launch.has_background and solo.data_wait - 1.5 * in_turns > tolerance * step / 2:
            return "a loader that the step waits for would catch up in the other side's turn"
    has_background = any(launch.has_background for launch in pair)
    if has_background and load_differs(*(solo.background / step for solo in solos)):
        return "one has more background work, which would slow both"
    return None


def disagreement(pair: Sequence[Launch], ours: Solo, theirs: Solo) -> float:
    """How much slower our side looks alone than in turns, as the logarithm of a ratio."""
    slowing = [
        _usual_time(launch, solo.blocks) / _usual_time(launch, launch.data.turns)
        for launch, solo in zip(pair, (ours, theirs), strict=True)
    ]
    return math.log(slowing[0] / slowing[1])


def _usual_time(launch: Launch, blocks: Sequence[Turn]) -> float:
    """Where a stall falls is chance, unless it is a wait for work in the background."""
    spikes = set() if launch.has_background else large_spikes(launch.data.series)
    calm = [block for block in blocks if spikes.isdisjoint(block.numbers)] or blocks
    return typical([block.seconds / block.steps for block in calm])
