"""Compare the V100 preset's times with profiler traces of eight real V100s.

    python scripts/v100.py dlrm_kineto.tar.gz    # from the test data of facebookresearch/param

A trace has each operator's input shapes and its kernels' durations. It lacks the shapes of results,
so an operator that is no matrix product is taken to write as much as its largest input holds.
Every other pair of an operator and its shapes gives the preset's latencies. The rest check them.
"""

import argparse
import math
import re
import statistics
from collections import defaultdict
from pathlib import Path

from pytest_recbench.diagnosis.traces import read_events
from pytest_recbench.records.files import read_documents
from pytest_recbench.simulation.graph import Node
from pytest_recbench.simulation.hardware import find_hardware
from pytest_recbench.simulation.predict.schedule import Costs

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
    """Return pairs of measured and predicted seconds by kind of work, and the fitted latencies."""
    size, pairs, latencies = len(traces), defaultdict(list), defaultdict(list)
    costs = Costs(find_hardware("v100", Path.cwd()), size)
    collectives = [[one for one in trace if one[0].name.startswith("nccl:")] for trace in traces]
    for calls in zip(*collectives, strict=True):
        nodes = [collective_node(span, size) for span, _ in calls]
        predicted = max(sum(costs.exchanging(node, 0, range(size)).values()) for node in nodes)
        # The rank that came last waited for nobody.
        pairs[nodes[0].name].append((min(seconds for _, seconds in calls), predicted))
    by_shapes = defaultdict(list)
    for span, seconds in (one for trace in traces for one in trace):
        if not re.search("^nccl:|lookup|embedding", span.name, re.IGNORECASE):
            by_shapes[span.name, str(span.args.get("Input Dims"))].append((span, seconds))
    for number, key in enumerate(sorted(by_shapes)):
        for span, seconds in by_shapes[key]:
            kind = "matrix products" if span.name in PRODUCTS else "other operators"
            cost = costs.running(operator_node(span))
            if number % 2:
                pairs[kind].append((seconds, sum(cost.values())))
            else:
                latencies[kind].append(seconds - sum(cost.values()) + cost["kernel"])
    return pairs, {kind: statistics.fmean(times) for kind, times in latencies.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("traces", type=Path)
    documents = read_documents(parser.parse_args().traces)
    pairs, latencies = compare([kernel_times(read_events(one)) for _, one in documents])
    for kind, seconds in latencies.items():
        print(f"fitted latency of {kind}: {seconds * 1e6:.1f} µs")
    print("\n| work | calls | measured | predicted | error |\n|---|--:|--:|--:|--:|")
    for kind, times in sorted(pairs.items()):
        real, ours = (statistics.fmean(column) * 1e6 for column in zip(*times, strict=True))
        print(f"| {kind} | {len(times)} | {real:.1f} µs | {ours:.1f} µs | {ours / real - 1:+.0%} |")


if __name__ == "__main__":
    main()
