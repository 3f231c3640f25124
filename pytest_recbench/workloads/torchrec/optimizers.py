"""Optimizers for the parameters that FBGEMM does not update, and the size of FBGEMM's state."""

import inspect
import re
from typing import Any, NamedTuple

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.settings.groups import DenseOptimizer, SparseOptimizer
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.planning import planned_tables

_CLASSES = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
    "rowwise_adagrad": RowWiseAdagrad,
}


def make_optimizer(model: DistributedModelParallel, settings: Settings) -> Any:
    """Return one optimizer for the dense layers, and for the tables that have no fused one."""
    kernels = {name: table.compute_kernel for name, table in planned_tables(model.plan)}
    dense, tables = {}, {}
    for name, weight in model.named_parameters():
        table = re.search(r"\.(?:embedding_bags|embeddings)\.([^.]+)\.weight$", name)
        kernel = kernels.get(table[1]) if table else None
        if kernel is None and weight.is_floating_point():  # Hashed ZCH keeps ids as a parameter.
            dense[name] = weight
        elif kernel == "dense":  # an unfused table, which still takes the sparse optimizer
            tables[name] = weight
    parts = []
    if tables:
        parts.append(_optimizer(tables, settings.optimizer))
    if dense:
        parts.append(_optimizer(dense, settings.dense_optimizer))
    return CombinedOptimizer(parts)


def _optimizer(weights: dict[str, Any], options: SparseOptimizer | DenseOptimizer) -> Any:
    if options.name not in _CLASSES:
        raise UnsupportedError(f"optimizer {options.name} cannot run with data_parallel tables")
    kind, arguments = _CLASSES[options.name], {**options.given(), "lr": options.lr}
    if spare := arguments.keys() - inspect.signature(kind).parameters.keys():
        raise RecbenchError(f"{kind.__name__} has no {min(spare)}; remove it from the setting")
    return KeyedOptimizerWrapper(weights, lambda parameters: kind(parameters, **arguments))


class OptimizerStates(NamedTuple):
    """How many fp32 values an optimizer keeps for each weight, and for each row, of a table."""

    per_weight: int
    per_row: int


_STATES = {
    "exact_adagrad": OptimizerStates(1, 0),
    "exact_row_wise_adagrad": OptimizerStates(0, 1),
    "adam": OptimizerStates(2, 0),
    "lamb": OptimizerStates(2, 0),
    "lars_sgd": OptimizerStates(1, 0),
    "partial_row_wise_adam": OptimizerStates(1, 1),
    "partial_row_wise_lamb": OptimizerStates(1, 1),
    "exact_sgd": OptimizerStates(0, 0),
    "sgd": OptimizerStates(0, 0),
    "none": OptimizerStates(0, 0),
}


def states_of(optimizer: EmbOptimType) -> OptimizerStates:
    """Return an optimizer's state sizes. An unlisted one counts as Adam, to miss no overflow."""
    return _STATES.get(optimizer.value, _STATES["adam"])
