"""TorchRec's sharders, with the fused optimizer and the communication that the settings ask for."""

import logging
from functools import cache
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders

from pytest_recbench._compat.names import FX_TRACER_LOGGER
from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.records.platform import DeviceType
from pytest_recbench.settings.groups import SparseOptimizer

_CALLED_EXACT = ("sgd", "adagrad", "rowwise_adagrad")
_ADAM_LIKE = ("eps", "weight_decay", "betas")
# FBGEMM takes every parameter for every optimizer, and drops those that do not apply.
_PARAMETERS = {
    "sgd": (),
    "adagrad": ("eps",),
    "rowwise_adagrad": ("eps", "weight_decay"),
    "lars_sgd": ("momentum", "weight_decay"),
}


def make_sharders(
    optimizer: SparseOptimizer, comm_dtype: str, device: torch.device, kind: DeviceType
) -> list[Any]:
    if comm_dtype in kind.embeddings.lacking_comm_dtypes:
        raise UnsupportedError(f"comm_dtype {comm_dtype} cannot run on {kind.name}")
    precision = CommType(comm_dtype)
    codecs = get_qcomm_codecs_registry(QCommsConfig(precision, precision), device=device)
    kinds = (
        EmbeddingBagCollectionSharder,
        EmbeddingCollectionSharder,
        ManagedCollisionEmbeddingBagCollectionSharder,
        ManagedCollisionEmbeddingCollectionSharder,
    )
    configured = [
        sharder(fused_params=_fused_params(optimizer, kind), qcomm_codecs_registry=codecs)
        for sharder in kinds
    ]
    replaced = {sharder.module_type for sharder in configured}
    return [
        *configured,
        *(other for other in get_default_sharders() if other.module_type not in replaced),
    ]


def fused_optimizer(name: str) -> EmbOptimType:
    """Return FBGEMM's constant for a name in the `optimizer` setting."""
    return EmbOptimType[(f"exact_{name}" if name in _CALLED_EXACT else name).upper()]


def _fused_params(optimizer: SparseOptimizer, device: DeviceType) -> dict[str, Any]:
    name, given = optimizer.name, optimizer.given()
    given.pop("lr", None)
    if spare := given.keys() - set(_PARAMETERS.get(name, _ADAM_LIKE)):
        raise RecbenchError(f"optimizer: FBGEMM's {name} has no {min(spare)}")
    available = device.embeddings.fused_optimizers
    if available is not None and name not in available:
        raise UnsupportedError(
            f"optimizer {name} cannot run on {device.name}; {', '.join(available)} can"
        )
    if "betas" in given:
        given["beta1"], given["beta2"] = given.pop("betas")
    if name == "rowwise_adagrad" and optimizer.weight_decay:
        given["weight_decay_mode"] = WeightDecayMode.L2
    return {"optimizer": fused_optimizer(name), "learning_rate": optimizer.lr, **given}


_NOISE: dict[str, str | tuple[str, ...]] = {
    "MethodLogger-NullHandler": "",  # every planner argument, meant for no handler
    "root": ("Sharding spec not found for", "[2D] Use inter host", "[Connection] 2D"),
    FX_TRACER_LOGGER: "is_fx_tracing will return true",
    "torchrec.distributed.planner.storage_reservations": "There is a known issue with",
    "torchrec.distributed.planner.types": "The topology was constructed directly",
    "torchrec.modules.mc_modules": "Skipping validation on ManagedCollisionModule",
    "torchrec.distributed.utils": "Sharding Type is data_parallel, caching params",
}


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return record.levelno > logging.WARNING or not str(record.msg).startswith(_NOISE[record.name])


@cache
def drop_log_noise() -> None:
    """Filter known harmless messages out of torch's and TorchRec's logs, once per process."""
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_worth_logging)
