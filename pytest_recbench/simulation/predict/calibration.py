"""Fitting a hardware file's factors, so that predictions match measured times and memory."""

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
from pytest_recbench.simulation.predict.schedule import Schedule, by_level

_ROUNDS = 4
_REGULARIZATION = 0.05
"""How strongly each factor is pulled towards the mean, for those the benchmarks barely test."""
_OUTLIER_SCALE = 0.1
"""The error in log time beyond which the fit treats a benchmark as an outlier."""
_MIB = 2**20
_CACHE_SIZES = (0, *(2**power for power in range(20, 28)))
_SMALL_PEAK = 0.1
"""Peaks are weighted as at least this share of the largest, so that their noise cannot dominate."""


@dataclass(frozen=True)
class Example:
    """A captured graph, and what the same benchmark measured on real hardware."""

    graph: Graph
    step_time: float
    peak_memory: float | None = None
    """The measured peak, less `process_memory` and what earlier tests left allocated."""
    process_memory: float = 0.0
    """What a CPU rank's interpreter and libraries take, if its report says."""

    def timeline(self, hardware: Hardware) -> Schedule:
        """Return the graph's schedule on `hardware`, in place of the one it was captured for."""
        return Schedule(self.graph.model_copy(update={"hardware": hardware}))


def calibrate(start: Hardware, examples: Sequence[Example]) -> Hardware:
    """Return `start` with its factors, cache size and memory figures fitted to the examples.

    The fit is repeated, since new factors can change the critical path.
    """
    hardware = start
    for _ in range(_ROUNDS):
        paths = [list(one.timeline(hardware).critical_path()) for one in examples]
        fits = {
            cache: _fit([_by_factor(path, hardware, cache) for path in paths], examples)
            for cache in _CACHE_SIZES
        }
        cache = min(fits, key=lambda size: fits[size][0])
        factors = {**hardware.factors, **fits[cache][1]}
        hardware = hardware.model_copy(update={"factors": factors, "cache": cache})
    return hardware.model_copy(update={"calibrated": True, **_memory_figures(start, examples)})


def _by_factor(
    path: Sequence[tuple[Node, str, float]], hardware: Hardware, cache: int
) -> dict[str, float]:
    """Return the critical path's unscaled seconds by factor, assuming a cache of this size."""
    totals: dict[str, float] = defaultdict(float)
    for node, part, seconds in path:
        plain = seconds / hardware.factors.get(part, 1)
        parts = by_level(plain, node.bytes, cache) if part in ("cache", "memory") else {part: plain}
        for name, share in parts.items():
            totals[name] += share
    return totals


def _fit(
    paths: list[dict[str, float]], examples: Sequence[Example]
) -> tuple[float, dict[str, float]]:
    """Fit the factors to the measured step times. Return the residual cost and the factors."""
    names = [name for name in FACTORS if any(path.get(name) for path in paths)]
    parts = np.array([[path.get(name, 0.0) for name in names] for path in paths])
    fixed = np.array([path.get("measured", 0.0) for path in paths])
    measured = np.array([example.step_time for example in examples])

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        errors = np.log((parts @ np.exp(logs) + fixed) / measured)
        return np.concatenate([errors, _REGULARIZATION * (logs - logs.mean())])

    if not names:
        return 0.0, {}
    fit = least_squares(residuals, np.zeros(len(names)), loss="soft_l1", f_scale=_OUTLIER_SCALE)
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
        process = _MIB * (in_host and not example.process_memory)
        sizes = [memory.temporaries(graph, fullest), memory.staged(fullest), process]
        rows.append(np.array([*sizes, peak - max(peaks)]) / max(peak, least))
    columns, excess = np.array(rows)[:, :-1], np.array(rows)[:, -1]
    (*shares, fitted), _ = nnls(columns, excess)
    # Leave a figure unchanged if no example has that kind of memory.
    kinds = zip(("scratch", "collective_scratch"), shares, columns.T, strict=False)
    figures = {name: round(float(share), 3) for name, share, column in kinds if column.any()}
    reserved = max(fitted, *(example.process_memory / _MIB for example in examples))
    return figures | ({"reserved_memory": round(float(reserved)) * _MIB} if in_host else {})
