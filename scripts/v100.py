"""Compare the V100 preset's times with profiler traces of eight real V100s.

    python scripts/v100.py dlrm_kineto.tar.gz    # from the test data of facebookresearch/param

A trace has each operator's input shapes and its kernels' durations. It lacks the shapes of results,
so an operator that is no matrix product is taken to write as much as its largest input holds.
"""

import argparse
import math
import statistics
from collections import defaultdict
from pathlib import Path

from pytest_recbench.diagnosis.events import read_events
from pytest_recbench.records.archives import read_documents
from pytest_recbench.simulation.graph import Node
from pytest_recbench.simulation.hardware import find_hardware
from pytest_recbench.simulation.predict.costs import Costs

ITEM_SIZES = {"float": 4, "int": 4, "long int": 8, "double": 8, "bool": 1}
PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1}
"""The position of the first of the two factors."""


def kernel_times(events):
    """Each operator or collective that launched kernels, with their seconds, in order of launch."""
    launched = {}
    for kernel in events.kernels:
        launch = events.launches.get(kernel.args.get("correlation"))
        if kernel.category != "kernel" or launch is None:
            continue
        around = [s for s in events.threads[launch.thread] if s.start <= launch.start <= s.end]
        owner = [s for s in around if s.is_operator or s.name.startswith("nccl:")][-1]
        entry = launched.setdefault((owner.start, owner.name), [owner, 0.0])
        entry[1] += (kernel.end - kernel.start) / 1e6
    return [launched[key] for key in sorted(launched)]


def input_bytes(span):
    given = zip(span.args.get("Input Dims", ()), span.args.get("Input type", ()), strict=True)
    return [math.prod(shape) * ITEM_SIZES[kind] for shape, kind in given if kind in ITEM_SIZES]


def operator_node(span):
    sizes = input_bytes(span)
    if span.name not in PRODUCTS:
        return Node(kind="operator", name=span.name, bytes=sum(sizes) + max(sizes, default=0))
    left, right = span.args["Input Dims"][PRODUCTS[span.name] :][:2]
    results = math.prod(left[:-1]) * right[-1]
    flops, moved = 2 * results * left[-1], sum(sizes) + ITEM_SIZES["float"] * results
    return Node(kind="operator", name=span.name, flops=flops, bytes=moved)


def collective_node(span, ranks):
    node = Node(kind="collective", name=span.name.removeprefix("nccl:"))
    node.bytes = sum(input_bytes(span))
    if node.name == "all_to_all":
        node.sends = node.receives = [node.bytes // ranks] * ranks
    return node


def compare(traces):
    """By kind of work, pairs of measured and predicted seconds. None where there is no model."""
    size = len(traces)
    costs, pairs = Costs(find_hardware("v100", Path.cwd()), size), defaultdict(list)
    collectives = [[one for one in trace if one[0].name.startswith("nccl:")] for trace in traces]
    for calls in zip(*collectives, strict=True):
        nodes = [collective_node(span, size) for span, _ in calls]
        predicted = max(sum(costs.exchanging(node, 0, range(size)).values()) for node in nodes)
        # The rank that came last waited for nobody.
        pairs[nodes[0].name].append((min(seconds for _, seconds in calls), predicted))
    for span, seconds in (one for trace in traces for one in trace):
        if span.name.startswith("nccl:"):
            continue
        if "lookup" in span.name.lower() or "embedding" in span.name.lower():
            pairs["lookups"].append((seconds, None))
            continue
        kind = "matrix products" if span.name in PRODUCTS else "other operators"
        pairs[kind].append((seconds, sum(costs.running(operator_node(span)).values())))
    return pairs


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("traces", type=Path)
    documents = read_documents(parser.parse_args().traces)
    pairs = compare([kernel_times(read_events(document)) for _, document in documents])
    print("| work | calls | measured, mean | predicted, mean | error of the sum | median error |")
    print("|---|--:|--:|--:|--:|--:|")
    for kind, times in sorted(pairs.items()):
        measured, predicted = zip(*times, strict=True)
        cells = [kind, len(times), f"{statistics.fmean(measured) * 1e6:.1f} µs", "", "", ""]
        if None not in predicted:
            cells[3:] = [
                f"{statistics.fmean(predicted) * 1e6:.1f} µs",
                f"{sum(predicted) / sum(measured) - 1:+.0%}",
                f"{statistics.median(ours / real - 1 for real, ours in times):+.0%}",
            ]
        print("| " + " | ".join(map(str, cells)) + " |")


if __name__ == "__main__":
    main()
