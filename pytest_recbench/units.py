"""Formatting quantities, percentages and lists of ranks for people to read."""

from collections.abc import Iterable

_SCALES = {
    "s": [(1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")],
    "B": [(2.0**40, " TiB"), (2.0**30, " GiB"), (2.0**20, " MiB"), (2.0**10, " KiB"), (1.0, " B")],
    "FLOP": [(1e12, " TFLOP"), (1e9, " GFLOP"), (1e6, " MFLOP"), (1e3, " kFLOP"), (1.0, " FLOP")],
    "B/s": [(1e9, " GB/s"), (1e6, " MB/s"), (1e3, " kB/s"), (1.0, " B/s")],
    "samples/s": [(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
}
_COUNTS = ("calls", "reads", "times", "modules", "tables")
"""The metric's name says what these count, so they are shown without a unit."""


def quantity(value: float, unit: str) -> str:
    """Format a value in a convenient multiple of its unit, such as `1.5 ms` or `3.2 GiB`."""
    if unit in _COUNTS:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2f}".rstrip("0").rstrip(".")
    if unit not in _SCALES:
        number = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return f"{number} {unit}".strip()
    scales = _SCALES[unit]
    size, suffix = next((scale for scale in scales if abs(value) >= scale[0]), scales[-1])
    scaled = value / size
    whole = abs(scaled) >= 100 or (size == 1 and unit != "s" and scaled == int(scaled))
    return f"{scaled:.{0 if whole else 1}f}{suffix}"


def percent(fraction: float) -> str:
    """Format a relative change as a signed percentage."""
    return f"{fraction:+.1%}" if abs(fraction) < 1 else f"{fraction:+.0%}"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}{'es' if noun.endswith('ch') else 's'}"


def consecutive_runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and last of each consecutive range: 0, 2, 3, 4 give (0, 0) and (2, 4)."""
    runs: list[tuple[int, int]] = []
    for number in sorted(numbers):
        if runs and number == runs[-1][1] + 1:
            runs[-1] = (runs[-1][0], number)
        else:
            runs.append((number, number))
    return runs


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as 'rank 1' or 'ranks 0, 2-7'."""
    numbers = list(ranks)
    spans = []
    for first, last in consecutive_runs(numbers):
        if last - first > 1:
            spans.append(f"{first}-{last}")
        else:
            spans += map(str, range(first, last + 1))
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(spans)}"


def rounded(value: float) -> float:
    """Round to four significant digits, which keeps stored files short."""
    return float(f"{value:.4g}")
