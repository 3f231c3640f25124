"""The plain loop and TorchRec's pipelines, with gradient accumulation around either."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.distributed.train_pipeline.gradient_accumulation import (
    GradientAccumulationConfig,
    GradientAccumulationWrapper,
)

from pytest_recbench._compat.torchrec_internals import AccumulablePipeline
from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.rank.devices import Device
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.data import Batch

_CLASSES = {
    "base": "TrainPipelineBase",
    "sparse_dist": "TrainPipelineSparseDist",
    "lite": "TrainPipelineSparseDistLite",
    "fused": "TrainPipelineFusedSparseDist",
    "semi_sync": "TrainPipelineSemiSync",
    "prefetch": "PrefetchTrainPipelineSparseDist",
    "eval": "EvalPipelineSparseDist",
    "eval_fused": "EvalPipelineFusedSparseDist",
}
NEED_STREAMS = ("fused", "semi_sync", "prefetch", "eval_fused")


class PlainLoop(AccumulablePipeline):
    """Forward, backward and optimizer in turn, behind the interface of TorchRec's pipelines."""

    def __init__(
        self, model: DistributedModelParallel, optimizer: Any, device: torch.device
    ) -> None:
        super().__init__(optimizer)
        self._model = model

    def progress(self, batches: Iterator[Batch]) -> Any:
        self.optimizer.zero_grad()
        loss, output = self._model(next(batches))
        loss.backward()
        self.optimizer.step()
        return output


def check_pipeline(settings: Settings, device: Device) -> None:
    """Raise if the chosen pipeline cannot run on this device, or with these settings."""
    name = settings.pipeline.name
    if name in NEED_STREAMS and device.why_no_streams:
        raise UnsupportedError(f"pipeline {name} needs CUDA streams, and {device.why_no_streams}")
    if name.startswith("eval") and settings.accumulate > 1:
        raise UnsupportedError(f"pipeline {name} has no gradients to accumulate")
    lineage = [kind for kind in _pipeline_class(name).__mro__ if "__init__" in vars(kind)]
    taken = set(inspect.signature(lineage[0]).parameters)
    if "kwargs" in taken:
        taken |= set(inspect.signature(lineage[1]).parameters)
    if spare := settings.pipeline.given().keys() - taken:
        raise RecbenchError(f"pipeline: {name} has no {min(spare)}; remove it")


def _pipeline_class(name: str) -> type[Any]:
    kind: type[Any] = PlainLoop if name == "plain" else getattr(train_pipelines, _CLASSES[name])
    return kind


def make_pipeline(
    model: DistributedModelParallel, optimizer: Any, settings: Settings, device: torch.device
) -> Any:
    name, arguments = settings.pipeline.name, settings.pipeline.given()
    if name == "semi_sync":
        arguments["start_batch"] = 0  # by default its first 900 batches are synchronous
    pipeline = _pipeline_class(name)(model, optimizer, device, **arguments)
    if settings.accumulate == 1:
        return pipeline
    config = GradientAccumulationConfig(num_steps=settings.accumulate)
    return GradientAccumulationWrapper(pipeline, optimizer, model, config)
