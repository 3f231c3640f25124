"""`recbench calibrate`: fit a hardware file, so that simulated runs match measured ones."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from pytest_recbench.errors import RecbenchError
from pytest_recbench.gate.identity import Identity
from pytest_recbench.records.files import read_file
from pytest_recbench.records.results import BenchmarkResult, Report
from pytest_recbench.report import table
from pytest_recbench.report.wording import printable
from pytest_recbench.simulation.graph import GRAPH_FILE, Graph, read_graph
from pytest_recbench.simulation.hardware import find_hardware, write_hardware
from pytest_recbench.units import percent, plural, quantity


def run(paths: Sequence[Path], output: Path) -> int:
    # Imported here, so that no other command waits for SciPy's optimizers.
    from pytest_recbench.simulation.predict.calibration import Example, calibrate

    if output.suffix.lower() not in (".yaml", ".yml"):
        raise RecbenchError(f"--output: a hardware file's name ends in .yaml, unlike {output}")
    if output.exists():
        try:
            find_hardware(str(output), Path.cwd())
        except RecbenchError:
            raise RecbenchError(
                f"--output would overwrite {output}, which is no hardware file; name another"
            ) from None
    graphs = [read_graph(file) for path in paths for file in sorted(path.rglob(GRAPH_FILE))]
    results = [result for path in paths if not path.is_dir() for result in _measured(path)]
    matches = [
        (graph, [one for one in results if _is_same_benchmark(graph, one)]) for graph in graphs
    ]
    examples = [
        Example(graph, median(run.metrics["step_time"].value for run in runs), *own_memory(runs))
        for graph, runs in matches
        if runs
    ]
    if not examples:
        raise RecbenchError(
            f"none of {plural(len(graphs), 'graph')} matches a timed benchmark. "
            "Run the same benchmarks on as many devices twice: with --recbench-json, and with "
            "--recbench-simulate and --recbench-profile. Then give that report and that folder."
        )
    start = examples[0].graph.hardware
    if any(example.graph.hardware != start for example in examples):
        raise RecbenchError("the graphs were simulated on different hardware; use one kind")
    platforms = sorted({str(result.platform) for result in results})
    source = f"Factors: fitted to {plural(len(examples), 'benchmark')} on {'; '.join(platforms)}."
    described = {"name": re.sub(r"[^\w-]+", "-", output.stem), "sources": (*start.sources, source)}
    hardware = calibrate(start, examples).model_copy(update=described)
    write_hardware(output, hardware)

    names = table.short_names([example.graph.id for example in examples])
    ratios = [one.timeline(hardware).step_time / one.step_time for one in examples]
    rows = [
        {
            "benchmark": names[one.graph.id],
            "measured": quantity(one.step_time, "s"),
            "error before": percent(one.timeline(start).step_time / one.step_time - 1),
            "after": percent(ratio - 1),
        }
        for one, ratio in zip(examples, ratios, strict=True)
    ]
    print("\n".join(table.align(rows)))
    error = math.expm1(fmean(abs(math.log(ratio)) for ratio in ratios))
    print(f"\nGeometric mean error {error:.1%} on these; expect more on other benchmarks.")
    if not any("between_hosts" in factor for factor in hardware.factors):
        print("No benchmark crossed hosts, so the network's figures are still unchecked.")
    print(printable(f"wrote {output}"))
    return 0


def own_memory(runs: Sequence[BenchmarkResult]) -> tuple[float, float]:
    """Return the median peak memory of the benchmark itself, and of the rest of its process.

    Both exclude what earlier tests left in the process, which depends on the tests' order.
    """
    own, process = [], []
    for peak in (run.metrics["peak_memory"] for run in runs if "peak_memory" in run.metrics):
        process.append(peak.idle + median(peak.code or [0]) if peak.idle else 0.0)
        own.append(max(0.0, peak.value - process[-1] - median(peak.leftovers or [0])))
    return median(own or [0]), median(process or [0])


def _measured(path: Path) -> list[BenchmarkResult]:
    report = read_file(path)
    if not isinstance(report, Report) or any(result.simulation for result in report.benchmarks):
        raise RecbenchError(f"{path} is not the --recbench-json report of a run on real devices")
    return [result for result in report.benchmarks if "step_time" in result.metrics]


def _is_same_benchmark(graph: Graph, result: BenchmarkResult) -> bool:
    """Tell whether the graph simulates the same benchmark, devices and settings as the result."""
    simulated, real = graph.platform, result.platform
    settings = {name: v for name, v in graph.conditions.settings.items() if name != "hardware"}
    conditions = graph.conditions.model_copy(update={"settings": settings})
    # A prediction's platform names the hardware file, and a measurement's names real devices.
    predicted = Identity.of(conditions, real, "counters")
    return (
        graph.id == result.id
        and (simulated.device, simulated.world_size, simulated.hosts)
        == (real.device, real.world_size, real.hosts)
        and not predicted.differences(Identity.of(result, real, "counters"))
    )
