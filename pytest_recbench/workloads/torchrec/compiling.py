"""Compiling a model's dense parts, and exporting a whole model with a dynamic batch."""

import inspect
import tempfile
import time
from collections.abc import Iterator
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.export.passes import move_to_device_pass
from torchrec import KeyedJaggedTensor
from torchrec.pt2.utils import register_fake_classes

from pytest_recbench.errors import UnsupportedError
from pytest_recbench.rank.state import TestState
from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.workloads.torchrec.data import Batch


def compile_dense_parts(model: nn.Module, state: TestState) -> None:
    compiler = state.usage.view.compile
    if compiler == "none":
        return
    parts = list(_dense_parts(model))
    if not parts:
        raise UnsupportedError(f"compile {compiler}: {state.usage.view.model} has no dense layers")
    start = time.perf_counter()
    for parent, name, part in parts:
        if compiler == "torchscript":
            setattr(parent, name, torch.jit.script(part))
        else:
            setattr(parent, name, torch.compile(part, backend=compiler))
    state.add_time("compile", time.perf_counter() - start)


def _dense_parts(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """Find the largest modules that take only tensors. Sharded embeddings give awaitables."""
    for name, child in parent.named_children():
        if type(child).__name__.endswith(("EmbeddingBagCollection", "EmbeddingCollection")):
            continue
        container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if container or any(map(_is_sparse, child.modules())):
            yield from _dense_parts(child)
        elif next(child.parameters(), None) is not None or next(child.buffers(), None) is not None:
            yield parent, name, child


def _is_sparse(module: nn.Module) -> bool:
    return "Keyed" in str(inspect.signature(module.forward))


def as_tensors(batch: Batch) -> tuple[torch.Tensor, ...]:
    """Flatten a batch: dense features, ids and lengths, then any weighted ones with weights."""
    tensors = [batch.dense_features]
    for features in (batch.sparse_features, batch.weighted_features):
        if features is not None:
            tensors += [features.values(), features.lengths().view(len(features.keys()), -1)]
            if features.weights_or_none() is not None:
                tensors.append(features.weights())
    return tuple(tensors)


class _FromTensors(nn.Module):
    """Wraps a model so that it takes `as_tensors(batch)`, since export needs plain tensors."""

    def __init__(self, model: nn.Module, example: Batch) -> None:
        super().__init__()
        self.model = model
        self._keys = example.sparse_features.keys()
        weighted = example.weighted_features
        self._weighted_keys = [] if weighted is None else weighted.keys()

    def forward(self, *tensors: torch.Tensor) -> Any:
        dense, ids, lengths, *weighted = tensors

        def features(keys: list[str], ids: Any, lengths: Any, weights: Any = None) -> Any:
            return KeyedJaggedTensor(keys, ids, weights, lengths.reshape(-1), stride=dense.size(0))

        weighted_features = features(self._weighted_keys, *weighted) if weighted else None
        return self.model(Batch(dense, features(self._keys, ids, lengths), None, weighted_features))


def exported(model: nn.Module, example: Batch, on_meta: nn.Module | None) -> nn.Module:
    """Export `model` to a file, and return the loaded program, which takes `as_tensors(batch)`.

    If given, `on_meta` is exported instead: a twin that gets its weights only on loading.
    """
    wrapped, inputs = _FromTensors(model, example), as_tensors(example)
    with torch.no_grad():
        expected = wrapped(*inputs)
        if on_meta is None:
            program = _round_trip(wrapped, inputs)
        else:
            twin = _FromTensors(on_meta, example)
            program = _round_trip(twin, tuple(tensor.to("meta") for tensor in inputs))
            program = _with_weights(program, wrapped, expected.device)
        loaded: nn.Module = program.module()
        try:
            torch.testing.assert_close(loaded(*inputs), expected)
        except (AssertionError, RuntimeError) as error:
            # Sizes that depend on the ids are made up on the meta device, and traced as constants.
            hint = "; try export=True" if on_meta else ""
            raise UnsupportedError(
                f"the exported program does not compute what the model does{hint}: "
                f"{_first_line(error)}"
            ) from None
    return loaded


_register_fake_classes = cache(register_fake_classes)


def _round_trip(model: nn.Module, inputs: tuple[torch.Tensor, ...]) -> ExportedProgram:
    _register_fake_classes()
    batch_axes = [0, *(tensor.dim() - 1 for tensor in inputs[1:])]
    dynamic = tuple({axis: Dim.DYNAMIC} for axis in batch_axes)
    try:
        model(*inputs)  # the tables learn the order of the features
        program = _export(model, inputs, dynamic)
    except Exception as error:
        hint = "; try export=True" if inputs[0].is_meta else ""
        if len(inputs[0]) == 1:
            hint = "; it needs a batch_size of at least 2"
        raise UnsupportedError(
            f"torch.export cannot take this model with a dynamic batch{hint}: {_first_line(error)}"
        ) from None
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder) / "model.pt2")
        return torch.export.load(Path(folder) / "model.pt2")


def _export(model: nn.Module, inputs: tuple[torch.Tensor, ...], dynamic: object) -> ExportedProgram:
    export = partial(torch.export.export, model, inputs, dynamic_shapes=(dynamic,), strict=False)
    # Now and then, torch 2.13 loses track of a scalar while it traces `KeyedJaggedTensor.split`,
    # and then finds a fake tensor among the constants. The same call works when it is repeated.
    try:
        return export()
    except RuntimeError as error:
        if "found a fake tensor in the exported program" not in str(error):
            raise
    return export()


def _with_weights(
    program: ExportedProgram, model: nn.Module, device: torch.device
) -> ExportedProgram:
    # FBGEMM keeps the same bytes under a name that depends on the device.
    buffer = DEVICE_TYPES[device.type].embeddings.weights_buffer
    for tensors in (program.state_dict, program.constants):
        for name, tensor in tensors.items():
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                tensors[name] = attrgetter(name.replace("weights_dev", buffer))(model)
    program.example_inputs = None  # on the meta device, from where nothing can be moved
    return move_to_device_pass(program, device)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
