"""Checking that a built-in model and its batches can fit in memory, before allocating them."""

from collections.abc import Iterable, Mapping

import torch

from pytest_recbench.rank.world import World, check_fits
from pytest_recbench.settings.tables import TableSpec, table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.data import RING
from pytest_recbench.workloads.torchrec.models import build_model
from pytest_recbench.workloads.torchrec.optimizers import states_of
from pytest_recbench.workloads.torchrec.sharders import fused_optimizer

_ON_HOST = ("fused_uvm", "fused_uvm_caching")


def check_training_fits(settings: Settings, world: World) -> None:
    """Raise if the model cannot fit. This uses a lower bound, so it refuses none that would run."""
    in_device = in_host = 0.0
    states = states_of(fused_optimizer(settings.optimizer.name)).per_weight
    for spec in table_specs(settings):
        kernel = spec.given.kernel or settings.kernel
        size = spec.bytes + states * spec.rows * spec.dim * 4
        copied = (spec.given.sharding or settings.sharding) == "data_parallel" or kernel == "dense"
        share = size if copied else size * settings.replicas / world.size
        if kernel in _ON_HOST or (kernel == "auto" and not copied and world.device.asynchronous):
            in_host += share  # the planner may leave it in the host's memory
        elif kernel != "key_value":
            in_device += share
    copies = 1 if settings.pipeline.name.startswith("eval") else 2  # weights and gradients
    holders = world.size if settings.dense_sharding == "fsdp2" else 1
    needs = {"tables": in_device, "dense layers": copies * _dense_bytes(settings) / holders}
    _check(needs | {"batches": _batch_bytes(settings)}, world, spillable=in_host)


def check_inference_fits(settings: Settings, world: World) -> None:
    tables = sum(spec.bytes for spec in table_specs(settings))
    needs = {"tables before quantizing": tables, "dense layers": _dense_bytes(settings)}
    _check(needs | {"batches": _batch_bytes(settings)}, world)


def check_batches_fit(settings: Settings, world: World) -> None:
    _check({"batches": _batch_bytes(settings)}, world)


def _dense_bytes(settings: Settings) -> float:
    with torch.device("meta"):
        model = build_model(settings)
    weights = [weight for weight in model.parameters() if not torch.nn.parameter.is_lazy(weight)]
    everything = sum(weight.numel() * weight.element_size() for weight in weights)
    return max(0, everything - sum(spec.bytes for spec in table_specs(settings)))


def _batch_bytes(settings: Settings) -> float:
    ids = 0 if settings.data or settings.variable_batch else _ids(table_specs(settings))
    return RING * settings.batch_size * (8 * ids + 4 * settings.dense_features)


def _ids(specs: Iterable[TableSpec]) -> int:
    return sum(spec.pooling_factor * len(spec.features) for spec in specs)


def _check(needs: Mapping[str, float], world: World, spillable: float = 0.0) -> None:
    fix = "Shrink it, for instance with --recbench-set scale=0.01, or use more devices"
    check_fits(needs, world, fix, spillable)
