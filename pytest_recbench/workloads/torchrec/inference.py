"""The built-in inference workload: on each rank, a whole model with quantized tables."""

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.inference.modules import quantize_inference_model

from pytest_recbench.errors import UnsupportedError
from pytest_recbench.rank.state import BuiltInStep, TestState
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec import compiling
from pytest_recbench.workloads.torchrec.compiling import compile_dense_parts
from pytest_recbench.workloads.torchrec.data import Batch
from pytest_recbench.workloads.torchrec.footprint import check_inference_fits
from pytest_recbench.workloads.torchrec.models import build_model, materialise, seeded
from pytest_recbench.workloads.torchrec.sharders import drop_log_noise

_DTYPES = {
    "fp16": torch.float16,
    "int8": torch.int8,
    "int4": torch.quint4x2,
    "int2": torch.quint2x4,
}


def float_model(settings: Settings, device: torch.device) -> nn.Module:
    """Build the seeded, unquantized model on `device`, in eval mode."""
    with seeded(device):
        return materialise(build_model(settings), device).eval()


def quantized(model: nn.Module, precision: str) -> nn.Module:
    """Quantize the tables in place, onto FBGEMM's IntNBitTableBatchedEmbeddingBagsCodegen."""
    drop_log_noise()
    result: nn.Module = quantize_inference_model(model, quantization_dtype=_DTYPES[precision])
    return result


def size_of(model: nn.Module) -> int:
    """Return the model's bytes. Each storage counts once, as tables are views into shared ones."""
    tensors = [*model.parameters(), *model.buffers()]
    storages = [getattr(tensor, "elem", tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class InferStep(BuiltInStep):
    """The `infer_step` fixture's value: each call returns the next batch's logits, once ready."""

    def __init__(self, batches: Sequence[Batch], state: TestState) -> None:
        settings, self._device = state.usage.view, state.world.device
        _refuse_unsupported(settings)
        check_inference_fits(settings, state.world)
        self.samples = settings.batch_size
        model = quantized(float_model(settings, self._device.torch), settings.quantize)
        state.constants["model_size"] = size_of(model)
        compile_dense_parts(model, state)
        self.model: Callable[..., Any] = model
        inputs: list[tuple[Any, ...]] = [(batch,) for batch in batches]
        if settings.export:
            start = time.perf_counter()
            meta_model = None
            if settings.export == "meta":
                meta_model = quantized(build_model(settings).to("meta").eval(), settings.quantize)
            self.model = compiling.exported(model, batches[0], meta_model)
            state.add_time("export", time.perf_counter() - start)
            inputs = [compiling.as_tensors(batch) for batch in batches]
        self._inputs = itertools.cycle(inputs)

    def __call__(self) -> torch.Tensor:
        with torch.no_grad():
            logits: torch.Tensor = self.model(*next(self._inputs))
        self._device.synchronize()
        return logits


def _refuse_unsupported(settings: Settings) -> None:
    specs = table_specs(settings)
    sharded = {settings.sharding, settings.kernel, "auto", None}
    sharded |= {choice for spec in specs for choice in (spec.given.sharding, spec.given.kernel)}
    if sharded != {"auto", None}:
        obstacle = "sharding or kernel: each rank serves a whole model"
    elif settings.replicas > 1 or settings.dense_sharding != "ddp":
        obstacle = "replicas or dense_sharding: each rank serves a whole model"
    elif any(spec.zch.name != "none" for spec in specs):
        obstacle = "zch: only training fills its map of ids"
    elif settings.variable_batch:
        obstacle = "variable_batch: quantized tables have no such kernel"
    elif settings.export and settings.compile != "none":
        obstacle = "both export and compile"
    else:
        return
    raise UnsupportedError(f"infer_step cannot run with {obstacle}")
