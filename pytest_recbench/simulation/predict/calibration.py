"""Fitting a hardware file's factors, so that graphs take as long as their benchmarks did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, nnls

from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.simulation.graph import Graph, Node
from pytest_recbench.simulation.hardware import FACTORS, Hardware
from pytest_recbench.simulation.predict import memory
from pytest_recbench.simulation.predict.schedule import Schedule

_ROUNDS = 4
_PULL = 0.05
"""How hard a factor is drawn to the common one, where the benchmarks say little of it."""
_NOISE = 0.1
_UNIT = 2**20
_CACHES = (0, *(2**power for power in range(20, 28)))
_SMALL_PEAK = 0.1
"""A peak below this share of the largest counts as that large, or its noise would rule the fit."""


@dataclass(frozen=True)
class Example:
    """A captured graph, and what the same benchmark measured on real hardware."""

    graph: Graph
    step_time: float
    peak_memory: float | None = None
    """Without what earlier tests left behind, and without `process_memory`."""
    process_memory: float = 0.0
    """What a CPU rank's interpreter and libraries take, if its report says."""

    def timeline(self, hardware: Hardware) -> Schedule:
        return Schedule(self.graph.model_copy(update={"hardware": hardware}))


def calibrate(start: Hardware, examples: Sequence[Example]) -> Hardware:
    """Fit the factors and the cache in rounds, since new ones can change the critical path."""
    hardware = start
    for _ in range(_ROUNDS):
        paths = [list(one.timeline(hardware).critical_path()) for one in examples]
        fits = {
            cache: _fit([_by_factor(path, hardware, cache) for path in paths], examples)
            for cache in _CACHES
        }
        cache = min(fits, key=lambda size: fits[size][0])
        factors = {**hardware.factors, **fits[cache][1]}
        hardware = hardware.model_copy(update={"factors": factors, "cache": cache})
    return hardware.model_copy(update={"calibrated": True, **_memory_figures(start, examples)})


def _by_factor(
    path: Sequence[tuple[Node, str, float]], hardware: Hardware, cache: int
) -> dict[str, float]:
    """The critical path as it would be with every factor at 1, and a cache of this size."""
    totals: dict[str, float] = defaultdict(float)
    for node, part, seconds in path:
        name = part
        if part in ("cache", "memory"):
            name = "cache" if node.bytes <= cache else "memory"
        totals[name] += seconds / hardware.factors.get(part, 1)
    return totals


def _fit(
    paths: list[dict[str, float]], examples: Sequence[Example]
) -> tuple[float, dict[str, float]]:
    """Return the remaining error, and the factors."""
    names = [name for name in FACTORS if any(path.get(name) for path in paths)]
    parts = np.array([[path.get(name, 0.0) for name in names] for path in paths])
    fixed = np.array([path.get("measured", 0.0) for path in paths])
    measured = np.array([example.step_time for example in examples])

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        errors = np.log((parts @ np.exp(logs) + fixed) / measured)
        return np.concatenate([errors, _PULL * (logs - logs.mean())])

    if not names:
        return 0.0, {}
    fit = least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=_NOISE)
    factors = zip(names, np.exp(fit.x), strict=True)
    return fit.cost, {name: float(f"{factor:.4g}") for name, factor in factors}


def _memory_figures(hardware: Hardware, examples: Sequence[Example]) -> dict[str, float]:
    """Fit the two kinds of scratch memory, and on CPU set `reserved_memory`.

    A CPU rank's measured peak is its whole process, whereas a GPU's leaves out the CUDA context,
    and so says nothing about what is reserved.
    """
    in_host = not DEVICE_TYPES[hardware.device].accelerator
    bare = hardware.model_copy(update={"scratch": 0.0, "collective_scratch": 0.0})
    measured = [(one, one.peak_memory) for one in examples if one.peak_memory]
    if not measured:
        return {}
    rows, least = [], _SMALL_PEAK * max(peak for _, peak in measured)
    for example, peak in measured:
        graph = example.graph.model_copy(update={"hardware": bare})
        peaks = [max(memory.usage(graph, rank).peaks.values()) for rank in graph.ranks]
        fullest = graph.ranks[peaks.index(max(peaks))]
        # Where a report does not say what the process takes, that is fitted too.
        process = _UNIT * (in_host and not example.process_memory)
        sizes = [memory.temporaries(graph, fullest), memory.staged(fullest), process]
        rows.append(np.array([*sizes, peak - max(peaks)]) / max(peak, least))
    columns, excess = np.array(rows)[:, :-1], np.array(rows)[:, -1]
    (*shares, fitted), _ = nnls(columns, excess)
    # A kind of memory that no example has keeps the figure that it had.
    kinds = zip(("scratch", "collective_scratch"), shares, columns.T, strict=False)
    figures = {name: round(float(share), 3) for name, share, column in kinds if column.any()}
    reserved = max(fitted, *(example.process_memory / _UNIT for example in examples))
    return figures | ({"reserved_memory": round(float(reserved)) * _UNIT} if in_host else {})
