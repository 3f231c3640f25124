"""Comparing the memory and set-up time of launches whose processes had run other tests before.

What those left behind adds to a peak, unless the benchmark would have made it anyway, as a cache.
And a cache shortens the set-up. Either way a launch gives only a range for what it would have read
in the baseline's place, and the range is the wider the more their leftovers differ.
"""

from statistics import fmean, median

from pytest_recbench.records.baselines import Reading

_SLACK = 0.01
"""Leftovers that differ by less than this share of the figure are alike."""


def like_for_like(
    name: str, new: Reading, old: Reading, *, confirming: bool
) -> tuple[Reading, Reading]:
    """The two readings, with launches that can be compared.

    The launch most like the baseline's sets the figure, and the others agree with it as far as
    their ranges allow. A confirmation has fresh processes, and need only leave room for the change.
    """
    if not ((new.leftovers or old.leftovers) and new.launches):
        return new, old
    usual = median(old.leftovers or [0.0])
    surpluses = [left - usual for left in new.leftovers or [0.0] * len(new.launches)]
    if new.code and old.code:
        new, old = (_with_code(one, fmean(old.code)) for one in (new, old))
    sign = -1 if name == "peak_memory" else 1
    ranges = [
        sorted([value, max(value + sign * surplus, value / 100)])
        for value, surplus in zip(new.launches, surpluses, strict=True)
    ]
    if confirming:
        return new.model_copy(update={"launches": [high for _, high in ranges]}), old
    figure, highest = min(ranges, key=lambda ends: ends[1] - ends[0])
    if name == "peak_memory" and min(surpluses) > _SLACK * new.value:
        figure = highest  # If this is too much, fresh processes will tell.
    launches = [min(max(figure, low), high) for low, high in ranges]
    return new.model_copy(update={"launches": launches}), old


def _with_code(peak: Reading, size: float) -> Reading:
    """Libraries' code is read in as it is first used, and stays for every later test."""
    launches = [
        max(1.0, value - code + size) for value, code in zip(peak.launches, peak.code, strict=True)
    ]
    return peak.model_copy(update={"launches": launches})


def unseen(name: str, new: Reading, old: Reading) -> float:
    """How much of a rise the difference in leftovers could hide in every one of our launches."""
    if name != "peak_memory":
        differences = [left - median(old.leftovers or [0.0]) for left in new.leftovers or [0.0]]
        return min(map(abs, differences))
    return max(0.0, median(old.leftovers or [0.0]) - max(new.leftovers or [0.0]))
