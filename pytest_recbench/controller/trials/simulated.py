"""The trial of a simulated benchmark: capture representative ranks, and judge the prediction."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from pytest_recbench.controller.groups.failures import RanksError
from pytest_recbench.controller.groups.hosts import Devices
from pytest_recbench.controller.groups.starter import Test
from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.trial import Trial, TrialOptions
from pytest_recbench.gate.comparison import Comparison
from pytest_recbench.gate.results import TrialResult
from pytest_recbench.protocol.measuring import round_up
from pytest_recbench.records.baselines import Entry, Reading
from pytest_recbench.records.files import file_stem
from pytest_recbench.records.measurement import Measurement
from pytest_recbench.records.platform import CPU, DeviceKind
from pytest_recbench.records.results import Observations
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.simulation.graph import GRAPH_FORMAT, Capture, Captured, Graph, SimulatedRank
from pytest_recbench.simulation.hardware import Hardware
from pytest_recbench.simulation.predict import prediction
from pytest_recbench.simulation.predict.prediction import counters, predict
from pytest_recbench.units import plural


@dataclass(frozen=True, kw_only=True)
class SimulatedDevices(Devices):
    """Devices that a hardware file describes. Each captured rank is a single CPU process."""

    hardware: Hardware

    @property
    def runs_on(self) -> DeviceKind:
        return CPU.name

    @property
    def simulated(self) -> str | None:
        return self.hardware.name

    @property
    def description(self) -> str:
        return f"{self.count} × simulated {self.hardware.name}"

    def remarks(self) -> list[str]:
        if self.hardware.calibrated:
            return []
        name = self.hardware.name
        return [f"times are advisory: {name} is not calibrated; see `recbench calibrate`"]


class SimulatedTrial(Trial):
    """Captures one rank of each kind in a `SimulatedWorld`, and compares what they predict."""

    def __init__(self, first: Launch, options: TrialOptions) -> None:
        super().__init__(first, options)
        self._ready = first.ready
        self._first = SimulatedRank.model_validate(self.test.world.arguments)
        self._notes = list(first.ready.notes)
        self._setup_times: dict[str, float] = {}

    @classmethod
    def prepare(
        cls, test: Test, devices: Devices, settings: Settings, fixtures: Collection[str]
    ) -> Test:
        assert isinstance(devices, SimulatedDevices)
        if "recbench" not in fixtures:
            raise RanksError("skipped", "it is no benchmark, and a simulation computes no results")
        if "infer_step" in fixtures:
            raise RanksError("unsupported", "infer_step cannot be simulated")
        if settings.cuda_graph:
            raise RanksError("unsupported", "cuda_graph cannot be simulated")
        if test.device != devices.kind:
            raise RanksError(
                "unsupported", f"device={test.device} on {devices} cannot be simulated"
            )
        hosts = devices.hosts_for(test.device, test.world_size)
        assert hosts is not None
        rank = SimulatedRank(hardware=devices.hardware, world_size=test.world_size, hosts=hosts)
        return replace(
            test, device=devices.runs_on, world_size=1, next_id=None, world=rank.as_world()
        )

    @classmethod
    def explain_failure(cls, test: Test, text: str) -> str:
        played = SimulatedRank.model_validate(test.world.arguments)
        return re.sub(r"^rank 0\b", f"rank {played.rank}", text) + (
            f"\n\nThis was a simulation of rank {played.rank} of {played.world_size}: alone, on "
            "recbench.device, which is the CPU, and computing no floating-point results."
        )

    def begin(self) -> None:
        self._trial_result = self._predict()

    def trial_result(self) -> TrialResult:
        return self._trial_result

    def _predict(self) -> TrialResult:
        graph, ready, options = self._graph(), self._ready, self.options
        readings, simulation = predict(graph)
        if options.profile_folder:
            prediction.save(graph, options.profile_folder / file_stem(graph.id))
        if ready.plan:
            readings["plan"] = Reading.of_plan(ready.plan)
        conditions = {**graph.conditions.conditions(), "commit": options.commit}
        rules = replace(options.rules, trusts_predicted_time=simulation.calibrated)
        entry = Entry(**conditions, metrics=readings)
        observations = Observations(
            step_ends_with=ready.step_ends_with,
            notes=list(dict.fromkeys([*self._notes, *_remarks(graph)])),
            setup_times=self._setup_times,
            simulation=simulation,
        )
        comparison = Comparison(entry, ready.platform, self.stored_baselines(), rules)
        return TrialResult(graph.id, comparison, observations)

    def _graph(self) -> Graph:
        """Capture rank 0, then each other representative rank in turn, and join their graphs."""
        first, hardware = self._capture(), self._first.hardware
        self._setup_times = first.setup_times
        chosen = prediction.choose(first.graph, first.shards, self._first.world_size)
        ranks = [first.graph]
        for rank in list(chosen)[1:]:
            self.options.progress(f"simulating rank {rank}")
            played = self._first.model_copy(update={"rank": rank, "broadcasts": first.broadcasts})
            self.side.rest()
            if not self.side.launch(replace(self.test, world=played.as_world())):
                raise RanksError("failed", f"as rank {rank}, the test did not call recbench(...)")
            ranks.append(self._capture().graph)
        for captured in ranks:
            captured.stands_for = chosen[captured.rank]
        settings = {**self._ready.conditions.settings, "hardware": hardware.digest()}
        return Graph(
            format=GRAPH_FORMAT,
            kind="graph",
            id=self.test.id,
            conditions=self._ready.conditions.model_copy(update={"settings": settings}),
            platform=self._ready.platform,
            hardware=hardware,
            cycle=self._ready.cycle,
            ranks=ranks,
            shards=first.shards,
        )

    def _capture(self) -> Captured:
        cycle = self._ready.cycle
        # DDP rebuilds its buckets after its second reduction, at the latest in the first cycle.
        command = Capture(first=round_up(cycle + 1, self._ready.counting_cycle), steps=2 * cycle)
        (captured,) = self.side.ask(command, Captured)
        self._notes += captured.notes
        values = {name: one.value for name, one in counters([captured.graph], cycle).items()}
        self.side.finish(Measurement(counters=values))
        return captured


def _remarks(graph: Graph) -> list[str]:
    remarks = []
    if spilled := sorted({shard.table for shard in graph.shards if shard.in_host}):
        remarks.append(
            f"{plural(len(spilled), 'table')} in the hosts' memory, such as {spilled[0]}"
        )
    signatures = (node.signature for rank in graph.ranks for node in rank.nodes)
    if graph.hardware.operators and graph.hardware.operators.keys().isdisjoint(signatures):
        remarks.append("none of the hardware file's `operators` is in this step")
    return remarks
