"""The figures that a test records itself, over its ranks and launches, as readings."""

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
    """Return the median. An exact figure that does not repeat is a sample, as a counter is."""
    values = [reading.value for reading in launches]
    update: dict[str, object] = {"value": median(values)}
    if not metric_of(name, launches[0]).exact:
        update["launches"] = values
    elif len(set(values)) > 1:
        update["by_pass"] = values
    return launches[0].model_copy(update=update)
