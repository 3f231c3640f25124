"""How much of the shorter of two activities is hidden behind the other."""

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.gate.stats.turns import trimmed_mean
from pytest_recbench.records.measurement import OverlapDetail

_ROUNDS = 5
_FEWEST_ROUNDS = 2


def measure_overlap(launch: Launch, limit: float) -> OverlapDetail:
    """Time each part alone and both together, in turns, so that all three meet the same machine."""
    parts, cycle = launch.ready.parts, launch.ready.cycle
    block = launch.data.timed_steps // len(launch.data.blocks)
    times: dict[str | None, list[float]] = {part: [] for part in (None, *parts)}
    spent = 0.0
    for done in range(_ROUNDS):
        if done >= _FEWEST_ROUNDS and spent > limit:
            break
        for part, series in times.items():
            turn = launch.run(block // cycle * cycle, cycle, part=part)
            series.append(turn.seconds / turn.steps)
            spent += turn.seconds
    alone, together = {part: trimmed_mean(times[part]) for part in parts}, trimmed_mean(times[None])
    share = (sum(alone.values()) - together) / min(alone.values())
    return OverlapDetail(alone=alone, together=together, share=min(1.0, max(0.0, share)))
