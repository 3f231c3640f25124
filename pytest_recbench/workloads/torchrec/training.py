"""The built-in training workload: a sharded model, its step, and TorchRec's metrics."""

import itertools
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import CacheParams
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import (
    DefaultTaskInfo,
    MetricsConfig,
    RecMetricDef,
    RecMetricEnum,
)

from pytest_recbench._compat.torchrec_internals import batch_loading_thread
from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.rank.state import BuiltInStep, TestState
from pytest_recbench.rank.world import World
from pytest_recbench.settings.tables import TableSpec, table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.compiling import compile_dense_parts
from pytest_recbench.workloads.torchrec.data import Batch
from pytest_recbench.workloads.torchrec.footprint import check_training_fits
from pytest_recbench.workloads.torchrec.managed_collisions import (
    check_managed_collisions,
    eviction_cycle,
    manage_collisions,
    managed_tables,
    remarks_on_intervals,
)
from pytest_recbench.workloads.torchrec.models import build_model, seeded
from pytest_recbench.workloads.torchrec.optimizers import make_optimizer
from pytest_recbench.workloads.torchrec.pipelines import check_pipeline, make_pipeline
from pytest_recbench.workloads.torchrec.sharders import drop_log_noise
from pytest_recbench.workloads.torchrec.sharding import shard_module

Output = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class LoopMetrics:
    """TorchRec's RecMetrics as in a training loop: updated each step, computed at intervals."""

    def __init__(self, settings: Settings, world: World) -> None:
        self.latest: dict[str, Any] = {}
        self._weights = torch.ones(settings.batch_size, device=world.device.torch)
        per_step = settings.batch_size * world.size
        # AUC keeps its whole window. One that fills within an interval keeps the step time steady.
        window = settings.metrics_window or per_step * settings.metrics_interval
        if window < per_step:
            raise RecbenchError(f"metrics_window={window} is less than a step's {per_step} samples")
        definition = RecMetricDef(rec_tasks=[DefaultTaskInfo], window_size=window)
        config = MetricsConfig(
            rec_tasks=[DefaultTaskInfo],
            rec_metrics={RecMetricEnum(name): definition for name in settings.metrics},
            compute_interval_steps=settings.metrics_interval,
        )
        self._module = generate_metric_module(
            metric_class=RecMetricModule,
            metrics_config=config,
            batch_size=settings.batch_size,
            world_size=world.size,
            my_rank=world.rank,
            state_metrics_mapping={},
            device=world.device.torch,
            process_group=world.group,
        )

    def update(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        task = DefaultTaskInfo
        self._module.update(
            {
                task.prediction_name: logits.sigmoid(),
                task.label_name: labels,
                task.weight_name: self._weights,
            }
        )
        if self._module.should_compute():
            computed = self._module.compute()
            # TorchRec 1.6 returns the values themselves, and later versions a promise of them.
            self.latest = dict(computed.resolve() if hasattr(computed, "resolve") else computed)


@torch.fx.wrap
def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor) or logits.shape != labels.shape:
        got = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise RecbenchError(f"the model must return one logit for each sample, and returned {got}")
    return nn.functional.binary_cross_entropy_with_logits(logits, labels)


class WithLoss(nn.Module):
    """Wraps a model to return (loss, output) for a batch, as TorchRec's pipelines expect."""

    def __init__(self, model: nn.Module, accumulate: int = 1) -> None:
        super().__init__()
        self.model = model
        self._accumulate = accumulate

    def forward(self, batch: Batch) -> tuple[torch.Tensor, Output]:
        logits = self.model(batch)
        loss = _loss(logits, batch.labels)
        # So that accumulated gradients are those of one larger batch.
        scaled = loss / self._accumulate if self._accumulate > 1 else loss
        return scaled, (loss.detach(), logits.detach(), batch.labels)


def build_sharded_model(state: TestState) -> DistributedModelParallel:
    settings = state.usage.view
    drop_log_noise()
    check_pipeline(settings, state.world.device)
    _check_combination(settings)
    check_managed_collisions(settings, state.world.size)
    state.notes += remarks_on_intervals(settings)
    check_training_fits(settings, state.world)
    with seeded(state.world.device.torch):
        model = build_model(settings)
        compile_dense_parts(model, state)
        manage_collisions(model, managed_tables(settings), state.world.size)
        constraints = {spec.name: _constraint(spec, settings) for spec in table_specs(settings)}
        trainable = WithLoss(model, settings.accumulate)
        return shard_module(trainable, state, constraints=constraints, built_in=True)


def _check_combination(settings: Settings) -> None:
    if settings.replicas == 1 and settings.sync_interval > 1:
        raise RecbenchError("sync_interval is for replicas, and there is one; set replicas too")
    if settings.dense_sharding == "fsdp2" and settings.accumulate > 1:
        raise UnsupportedError(
            "dense_sharding fsdp2 cannot run with accumulate: TorchRec would reduce at every step"
        )
    if settings.dense_sharding == "fsdp2" and settings.compile == "torchscript":
        raise UnsupportedError("dense_sharding fsdp2 cannot run with compile torchscript")


def _constraint(spec: TableSpec, settings: Settings) -> ParameterConstraints:
    given = spec.given
    sharding, kernel = given.sharding or settings.sharding, given.kernel or settings.kernel
    if given.cache_load_factor and kernel not in ("fused_uvm_caching", "key_value"):
        raise RecbenchError(f"{spec.name}: cache_load_factor needs a kernel with a cache")
    cache = None
    if kernel in ("fused_uvm_caching", "key_value"):
        prefetch = settings.pipeline.name == "prefetch"
        cache = CacheParams(load_factor=given.cache_load_factor, prefetch_pipeline=prefetch)
    return ParameterConstraints(
        sharding_types=None if sharding == "auto" else [sharding],
        compute_kernels=None if kernel == "auto" else [kernel],
        min_partition=given.min_partition,
        pooling_factors=[1 if settings.data else spec.pooling_factor] * len(spec.features),
        is_weighted=spec.weighted,
        cache_params=cache,
    )


class TrainStep(BuiltInStep):
    """The `train_step` fixture's value: each call trains on the next batch, and returns its loss.

    It owns the optimizer and the pipeline, and cycles through a fixed list of batches. The fixture
    closes it when the test ends.
    """

    def __init__(
        self, model: DistributedModelParallel, batches: Sequence[Batch], state: TestState
    ) -> None:
        settings, device = state.usage.view, state.world.device.torch
        self.samples = settings.batch_size
        self.optimizer = make_optimizer(model, settings)
        self.pipeline = make_pipeline(model, self.optimizer, settings, device)
        self.metrics = LoopMetrics(settings, state.world) if settings.metrics else None
        self._training = not settings.pipeline.name.startswith("eval")
        model.train(self._training)
        self._batches = itertools.cycle(batches)
        self._replicated = model if settings.replicas > 1 and self._training else None
        self._steps_to_sync = itertools.cycle(range(settings.sync_interval - 1, -1, -1))
        state.cycle = math.lcm(
            settings.accumulate,
            settings.metrics_interval if self.metrics else 1,
            settings.sync_interval,
            eviction_cycle(settings),
        )

    def __call__(self) -> torch.Tensor:
        if self._training:
            output = self.pipeline.progress(self._batches)
        else:
            with torch.no_grad():
                output = self.pipeline.progress(self._batches)
        if self._replicated is not None and not next(self._steps_to_sync):
            self._replicated.sync()
        loss, logits, labels = cast(Output, output)
        if self.metrics:
            self.metrics.update(logits, labels)
        return loss

    def close(self) -> None:
        """Stop the thread in which the eval pipeline loads batches."""
        if loader := batch_loading_thread(self.pipeline):
            loader.stop()
            deadline = time.monotonic() + 10
            # It cannot be joined: TorchRec's class hides a method that `join` needs.
            while loader in threading.enumerate() and time.monotonic() < deadline:
                time.sleep(0.001)
