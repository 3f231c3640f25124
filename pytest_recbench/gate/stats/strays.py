"""Stalls that go by the clock or by chance. They have no period, but they stay on their own side.

A stray is a large spike that fits no pattern. While two sides take turns, the machine's strays
fall on both alike.
"""

from pytest_recbench.gate.stats.stalls import StallFindings

_ONE_SIDED_CHANCE = 0.005
_SUSPICIOUS_CHANCE = 0.35
"""As when the only two large spikes are both on our side."""
_SUSPICIOUS_SHARE = 0.08


def are_one_sided(ours: StallFindings, theirs: StallFindings) -> bool:
    """Whether too many fall on our side to be chance."""
    if ours.stray_share <= theirs.stray_share:
        return False
    return _chance_of_so_many(ours, theirs, _exposure(ours, theirs)) <= _ONE_SIDED_CHANCE


def lean_our_way(ours: StallFindings, theirs: StallFindings) -> bool:
    """Whether they favour our side enough to be worth watching for longer."""
    if len(ours.strays) < 2 or ours.stray_share - theirs.stray_share < _SUSPICIOUS_SHARE:
        return False
    # That the control has been watched for fewer steps is no reason to stop watching.
    return _chance_of_so_many(ours, theirs, min(0.5, _exposure(ours, theirs))) < _SUSPICIOUS_CHANCE


def _exposure(ours: StallFindings, theirs: StallFindings) -> float:
    return ours.steps / (ours.steps + theirs.steps)


def _chance_of_so_many(ours: StallFindings, theirs: StallFindings, exposure: float) -> float:
    """That a machine which treats both sides alike gives ours at least as many as it has."""
    from scipy.special import bdtrc  # a fifth of a second, which many runs never need

    return float(bdtrc(len(ours.strays) - 1, len(ours.strays) + len(theirs.strays), exposure))
