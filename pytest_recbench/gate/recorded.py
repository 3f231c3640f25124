"""The figures that a test records itself, over its ranks and launches, as readings."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from pytest_recbench.gate.launches import LaunchData
from pytest_recbench.records.baselines import Reading, metric_of


def by_launch(launches: Sequence[LaunchData]) -> dict[str, list[Reading]]:
    """Each figure of each launch, from the rank on which it is worst."""
    figures = defaultdict(list)
    for launch in launches:
        for name in dict.fromkeys(name for rank in launch.recorded for name in rank):
            ranks = [rank[name] for rank in launch.recorded if name in rank]
            metric = metric_of(name, ranks[0])
            worst = min if metric.higher_is_better else max
            # Where no timing is taken or trusted, neither is anything else that is measured.
            if metric.exact or launch.turns:
                figures[name].append(worst(ranks, key=lambda reading: reading.value))
    return figures


def over_launches(name: str, launches: Sequence[Reading]) -> Reading:
    """An exact figure that does not repeat is taken at its best, as an unstable counter is."""
    metric = metric_of(name, launches[0])
    if metric.exact:
        return min(launches, key=lambda reading: metric.sign * reading.value)
    values = [max(reading.value, metric.floor) for reading in launches]
    value = float(f"{math.exp(median(map(math.log, values))):.9g}")
    update = {"value": value if value > metric.floor else 0.0, "launches": values}
    return launches[0].model_copy(update=update)
