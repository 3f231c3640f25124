"""How long one operator or collective takes on given hardware."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytest_recbench.simulation.graph import Node
from pytest_recbench.simulation.hardware import Hardware

Cost = dict[str, float]
"""Seconds, by the factor of the hardware file that scales them."""
_ROOTED_TREES = ("broadcast", "reduce")


class _Protocol(NamedTuple):
    """One of NCCL's ways to send: its share of a link, and the seconds that it adds to LL's."""

    share: float
    start: float = 0.0
    near_hop: float = 0.0
    far_hop: float = 0.0


# From NCCL's src/graph/tuning.cc, for rings on NVLink.
_LL = _Protocol(0.5)
_LL128 = _Protocol(0.92, start=7.4e-6, near_hop=1.3e-6, far_hop=1.3e-6)
_SIMPLE = _Protocol(1.0, start=1.8e-6, near_hop=2.8e-6, far_hop=11.3e-6)


class Costs:
    """How long each kind of node takes on the given hardware."""

    def __init__(self, hardware: Hardware, devices_per_host: int) -> None:
        self._hardware = hardware
        self._per_host = devices_per_host

    def issuing(self) -> Cost:
        return self._scaled({"host": self._hardware.operator_overhead})

    def running(self, node: Node) -> Cost:
        hardware = self._hardware
        if hardware.operators and node.signature in hardware.operators:
            return {"measured": hardware.operators[node.signature]}
        if node.kind == "lookup":
            limits = {node.name: node.estimate}
        else:
            rate = hardware.flops.get(node.math, hardware.flops["fp32"])
            source = "cache" if node.bytes <= hardware.cache else "memory"
            limits = {"matmul": node.flops / rate, source: node.bytes / hardware.memory_bandwidth}
        limit, seconds = max(self._scaled(limits).items(), key=lambda item: item[1])
        own = hardware.matmul_latency if node.flops else None
        latency = hardware.kernel_latency if own is None else own
        return {limit: seconds, **self._scaled({"kernel": latency})}

    def exchanging(self, node: Node, rank: int, members: Sequence[int]) -> Cost:
        near = [member // self._per_host == rank // self._per_host for member in members]
        if node.sends or node.receives:
            latency, transfer, far = self._peer_to_peer(node, members.index(rank), near)
        else:
            latency, transfer, far = *self._pipelined(node, len(members), sum(near)), not all(near)
        name = f"{node.name}.{'between_hosts' if far else 'within_host'}"
        latency += self._hardware.collective_latency
        return self._scaled({f"{name}.latency": latency, f"{name}.transfer": transfer})

    def _peer_to_peer(self, node: Node, own: int, near: list[bool]) -> tuple[float, float, bool]:
        """Each pair has its own message. Both links, and both directions, work at once."""
        latency = transfer = 0.0
        peers: list[int] = []
        sizes = [side or [0] * len(near) for side in (node.sends, node.receives)]
        for link, wanted in (
            (self._hardware.within_host, True),
            (self._hardware.between_hosts, False),
        ):
            on_link = [p for p, is_near in enumerate(near) if is_near == wanted and p != own]
            peers = [p for p in on_link if sizes[0][p] or sizes[1][p]]
            latency += len(peers) * link.latency
            most = max(sum(side[p] for p in peers) for side in sizes)
            transfer = max(transfer, most / link.bandwidth)
        return latency, transfer, bool(peers)

    def _pipelined(self, node: Node, size: int, local: int) -> tuple[float, float]:
        """The latency and the transfer time under the fastest protocol, as NCCL chooses it."""
        most = self._hardware.low_latency_bandwidth
        if most is None:
            return self._under(_Protocol(1.0), node, size, local)
        slower_starts = (self._under(one, node, size, local) for one in (_LL128, _SIMPLE))
        return min(self._under(_LL, node, size, local, most), *slower_starts, key=sum)

    def _under(
        self, protocol: _Protocol, node: Node, size: int, local: int, most: float = math.inf
    ) -> tuple[float, float]:
        """Rings, and trees between hosts. A host's ranks pool their network adapters."""
        near, far, hosts = self._hardware.within_host, self._hardware.between_hosts, size / local
        bandwidth = near.bandwidth if local > 1 else math.inf
        if hosts > 1:
            bandwidth = min(bandwidth, local * far.bandwidth)
        near_hop, far_hop = near.latency + protocol.near_hop, far.latency + protocol.far_hop
        tree = (local - 1) * near_hop + math.ceil(math.log2(hosts)) * far_hop
        ring = (size - hosts) * near_hop + (hosts - 1) * far_hop
        latency, passes = {
            "all_reduce": (2 * tree, 2 * (size - 1) / size),
            "barrier": (2 * tree, 0),
            "all_gather": (ring, size - 1),
            "reduce_scatter": (ring, (size - 1) / size),
            **dict.fromkeys(_ROOTED_TREES, (tree, 1)),
        }.get(node.name, (0, 0))
        return latency + protocol.start, passes * node.bytes / min(most, protocol.share * bandwidth)

    def _scaled(self, cost: Cost) -> Cost:
        return {name: time * self._hardware.factors.get(name, 1) for name, time in cost.items()}
