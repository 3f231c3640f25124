"""The step behind the `collective` fixture, and the computation that can overlap with it."""

from collections.abc import Callable

import torch

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.rank.instruments.base import Step
from pytest_recbench.rank.state import BuiltInStep, TestState
from pytest_recbench.rank.world import World, check_fits
from pytest_recbench.records.measurement import Transfer
from pytest_recbench.settings.communication import COMPUTE, CollectiveChoice
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.collectives.exchanges import Exchange, Works, bus_factor, wait_for
from pytest_recbench.workloads.collectives.subgroups import GroupMaker, Team


def compute_step(settings: Settings, world: World) -> Callable[[bool], Works]:
    """Return the matmul or lookup that `overlap` names, with the signature of `Exchange.issue`."""
    device = world.device.torch
    generator = torch.Generator(device).manual_seed(world.rank)
    if settings.overlap.name == "matmul":
        side = settings.overlap.dim or world.device.description.matrix_side
        check_fits({"matrices": 3 * 4 * side**2}, world, "Lower overlap.dim")
        left, right, product = torch.rand(3, side, side, generator=generator, device=device)

        def multiply(_: bool) -> Works:
            torch.mm(left, right, out=product)
            return ()

        return multiply

    shape, bags = (settings.rows, settings.embedding_dim), settings.batch_size
    needs = {"table": 4 * shape[0] * shape[1], "ids": 8 * bags * settings.pooling_factor}
    check_fits(needs, world, "Lower `rows` or `batch_size`")
    table = torch.rand(shape, generator=generator, device=device)
    ids = torch.randint(
        settings.rows, (bags * settings.pooling_factor,), generator=generator, device=device
    )
    offsets = torch.arange(bags, device=device) * settings.pooling_factor

    def look_up(_: bool) -> Works:
        torch.nn.functional.embedding_bag(ids, table, offsets, mode="sum")
        return ()

    return look_up


class CollectiveStep(BuiltInStep):
    """Each call issues the collective once. Every `queue_depth`-th call waits for them all."""

    def __init__(self, state: TestState, groups: GroupMaker) -> None:
        settings, self._world = state.usage.view, state.world
        choice, depth, overlap = settings.collective, settings.queue_depth, settings.overlap
        refuse_conflicts(settings)
        size, dtype = (0, "fp32") if choice.name == "barrier" else (settings.size, settings.dtype)
        second_size = 0 if overlap.name in ("none", *COMPUTE) else overlap.size or settings.size
        check_fits({"buffers": depth * (size + second_size)}, self._world, "Lower `size`")

        def exchanges(choice: CollectiveChoice, size: int, team: Team) -> list[Exchange]:
            # Calls that are under way together each have their own tensors.
            kind, device = getattr(torch, _DTYPES.get(dtype, dtype)), self._world.device.torch
            return [Exchange(choice, size, kind, team, device) for _ in range(depth)]

        team = groups.team(settings.groups)
        self._exchanges = exchanges(choice, size, team)
        lanes = {str(choice.name): [exchange.issue for exchange in self._exchanges]}
        if overlap.name in COMPUTE:
            lanes[overlap.name] = [compute_step(settings, self._world)] * depth
        elif overlap.name != "none":
            beside = CollectiveChoice.model_validate(overlap.name)
            second = exchanges(beside, second_size, groups.team(overlap.groups or settings.groups))
            label = f"{'second ' if overlap.name == choice.name else ''}{overlap.name}"
            lanes[label] = [exchange.issue for exchange in second]
            self._exchanges += second

        synchronize = self._world.device.synchronize
        self._queue = _Queue(list(lanes.values()), synchronize)
        self.enqueue = self._queue.enqueue
        self.stride = state.cycle = depth
        if len(lanes) > 1:
            self.parts = {name: _Queue([lane], synchronize) for name, lane in lanes.items()}
        elif size:
            factor = bus_factor(choice.name, team.size)
            self.transfer = Transfer(bytes=self._exchanges[0].bytes, bus_factor=factor)

    def __call__(self) -> None:
        self._queue()

    def check(self, step: Step) -> None:
        """Run `step` on known values, and raise if a collective delivers the wrong data."""
        if not self._world.device.computes_values:
            return
        assert self.stride is not None
        while self._queue.position:
            self._queue()
        for exchange in self._exchanges:
            exchange.load()
        for _ in range(self.stride):
            step()
        try:
            for exchange in self._exchanges:
                exchange.verify()
        finally:
            self._world.barrier()


class _Queue:
    """Issues the next slot of calls at each step, and waits for them all after the last slot.

    A lane is one kind of work, with a call for each slot. Lanes run side by side.
    """

    def __init__(self, lanes: list[list[Callable[[bool], Works]]], synchronize: Step) -> None:
        self.position = 0
        self._slots = list(zip(*lanes, strict=True))
        self._synchronize = synchronize
        self._in_flight: list[Works] = []
        self._only = lanes[0][0] if len(lanes) == len(self._slots) == 1 else None

    def enqueue(self) -> None:
        """Take a step without synchronising. On CUDA a wait only orders the streams."""
        if self._only:
            self._only(False)
            return
        self._in_flight += [issue(True) for issue in self._slots[self.position]]
        self.position = (self.position + 1) % len(self._slots)
        while not self.position and self._in_flight:
            wait_for(self._in_flight.pop(0))

    def __call__(self) -> None:
        self.enqueue()
        if not self.position:
            self._synchronize()


_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def refuse_conflicts(settings: Settings) -> None:
    """Raise if the `collective`, `overlap` and `queue_depth` settings cannot be combined."""
    names = {settings.collective.name, settings.overlap.name}
    if "ping_pong" in names and (settings.queue_depth > 1 or settings.overlap.name != "none"):
        raise UnsupportedError(
            "ping_pong waits for each reply, so it takes no queue_depth or overlap; use send_recv"
        )
    if settings.collective.name == "barrier" and settings.overlap.name not in ("none", *COMPUTE):
        raise RecbenchError("to run a barrier beside a collective, name the barrier in `overlap`")
