"""TorchRec's models behind one interface: a batch gives one logit for each sample."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)
from torchrec.distributed.test_utils import test_model
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN

from pytest_recbench._compat.torchrec_internals import set_collection_device
from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.records.platform import DEVICE_TYPES
from pytest_recbench.settings.choices import REGISTERED
from pytest_recbench.settings.tables import TableSpec, table_specs
from pytest_recbench.settings.vocabulary import Settings
from pytest_recbench.workloads.torchrec.attention import SequenceAttention
from pytest_recbench.workloads.torchrec.data import Batch

META = torch.device("meta")
_TAKE_WEIGHTED = ("sparsenn", "sparsenn_preproc", "ebc")
_TAKE_SEQUENCES = ("sparsenn_mixed", "ec", "sequential")


def build_model(settings: Settings) -> nn.Module:
    """Build the model that the settings name, with its tables on the meta device."""
    specs, name = table_specs(settings), settings.model
    for spec in specs:
        if hasattr(nn.ModuleDict, spec.name):
            raise RecbenchError(f"tables: torch's modules use the name {spec.name!r}; take another")
        if spec.dtype == "bf16":
            raise UnsupportedError(f"dtype bf16 for {spec.name}: FBGEMM has fp32 and fp16 tables")
        if spec.weighted and name not in _TAKE_WEIGHTED:
            raise RecbenchError(
                f"{spec.name} is weighted; only {', '.join(_TAKE_WEIGHTED)} take it"
            )
        if spec.pooling == "none" and name not in (*_TAKE_SEQUENCES, *REGISTERED):
            raise RecbenchError(
                f"{spec.name} is not pooled; only {', '.join(_TAKE_SEQUENCES)} take it"
            )
    plain = [_config(spec) for spec in specs if not spec.weighted]
    weighted = [_config(spec) for spec in specs if spec.weighted]
    if not plain:
        raise RecbenchError("tables: at least one must be without weights")
    if name in REGISTERED:
        model = REGISTERED[name](plain, settings)
        if not isinstance(model, nn.Module):
            raise RecbenchError(
                f"the factory of {name} returned {type(model).__name__}, not a Module"
            )
        return model
    return _BUILT_IN[name](plain, weighted, settings)


def _config(spec: TableSpec) -> Any:
    common = {
        "name": spec.name,
        "num_embeddings": spec.rows,
        "embedding_dim": spec.dim,
        "feature_names": list(spec.features),
        "data_type": DataType[spec.dtype.upper()],
    }
    if spec.pooling == "none":
        return EmbeddingConfig(**common)
    return EmbeddingBagConfig(**common, pooling=PoolingType[spec.pooling.upper()])


def _common_dim(tables: Sequence[Any], settings: Settings) -> int:
    dims = sorted({int(table.embedding_dim) for table in tables})
    if len(dims) > 1:
        raise RecbenchError(
            f"{settings.model} needs one embedding_dim for these tables, not {dims}; "
            "sparsenn and ebc take several"
        )
    return dims[0]


def _single_layer_size(settings: Settings, name: str, default: int) -> int:
    """Return the size in a layer setting for which the model has only one layer."""
    sizes = getattr(settings, name) or (default,)
    if len(sizes) > 1:
        raise RecbenchError(f"{name}={list(sizes)}: {settings.model} has one layer there")
    return int(sizes[0])


class _DLRM(nn.Module):
    def __init__(self, tables: list[Any], _: list[Any], settings: Settings) -> None:
        super().__init__()
        # At a dimension of 128 the defaults are those of MLPerf's DLRM.
        dim = _common_dim(tables, settings)
        arguments = (
            EmbeddingBagCollection(tables, device=META),
            settings.dense_features,
            [*(settings.dense_layers or (4 * dim, 2 * dim)), dim],
            [*(settings.over_layers or (8 * dim, 8 * dim, 4 * dim, 2 * dim)), 1],
        )
        if settings.model == "dlrm":
            self.model = DLRM(*arguments)
        else:
            self.model = DLRM_DCN(*arguments, settings.cross_layers, settings.cross_rank or 4 * dim)

    def forward(self, batch: Batch) -> Any:
        return self.model(batch.dense_features, batch.sparse_features).squeeze(-1)


class _DeepFM(nn.Module):
    def __init__(self, tables: list[Any], _: list[Any], settings: Settings) -> None:
        super().__init__()
        dim = _common_dim(tables, settings)
        self.model = SimpleDeepFMNN(
            settings.dense_features,
            EmbeddingBagCollection(tables, device=META),
            hidden_layer_size=_single_layer_size(settings, "dense_layers", 4 * dim),
            deep_fm_dimension=_single_layer_size(settings, "over_layers", 4 * dim),
        )
        del self.model.over_arch.model[-1]  # its sigmoid

    def forward(self, batch: Batch) -> Any:
        return self.model(batch.dense_features, batch.sparse_features).squeeze(-1)


class _SparseNN(nn.Module):
    def __init__(self, tables: list[Any], weighted: list[Any], settings: Settings) -> None:
        super().__init__()
        *hidden, out = settings.dense_layers or (test_model.DENSE_LAYER_OUT_SIZE,)
        self.dense = test_model.TestDenseArch(settings.dense_features, None, out, hidden)
        del self.dense.dummy_param  # never used, so DDP would wait for its gradient
        self.sparse = test_model.TestEBCSparseArch(tables, weighted, META)
        over = settings.over_layers
        if over is None and settings.regroup:
            self.over = test_model.TestOverArch(tables, weighted, dense_arch_out_size=out)
        elif over is None or len(set(over)) > 1:
            raise RecbenchError("sparsenn needs over_layers here, all of one size")
        else:
            self.over = test_model.TestOverArchLarge(
                tables,
                weighted,
                dense_arch_out_size=out,
                over_arch_out_size=over[0],
                over_arch_hidden_layers=len(over) - 1,
                skip_regroup=not settings.regroup,
            )

    def forward(self, batch: Batch) -> Any:
        pooled = self.sparse(batch.sparse_features, batch.weighted_features)
        return self.over(self.dense(batch.dense_features), pooled).mean(dim=1)


def _model_input(batch: Batch) -> Any:
    parts = (batch.dense_features, batch.sparse_features, batch.weighted_features, batch.labels)
    return test_model.ModelInput(*parts)


class _Mixed(nn.Module):
    def __init__(self, tables: list[Any], _: list[Any], settings: Settings) -> None:
        super().__init__()
        sequences = [table for table in tables if isinstance(table, EmbeddingConfig)]
        if not 0 < len(sequences) < len(tables):
            raise RecbenchError("sparsenn_mixed needs tables with pooling=none, and pooled ones")
        _common_dim(sequences, settings)
        *hidden, out = settings.dense_layers or (test_model.DENSE_LAYER_OUT_SIZE,)
        self.model = test_model.TestMixedEmbeddingSparseArch(tables, device=META)
        self.model.dense = test_model.TestDenseArch(settings.dense_features, None, out, hidden)
        del self.model.dense.dummy_param
        self.model.over = test_model.TestMixedSequenceOverArch(
            [table for table in tables if not isinstance(table, EmbeddingConfig)],
            sequences,
            [],
            dense_arch_out_size=out,
            over_arch_out_size=_single_layer_size(
                settings, "over_layers", test_model.OVER_ARCH_OUT_SIZE
            ),
        )

    def forward(self, batch: Batch) -> Any:
        sparse = self.model.sparse_forward(_model_input(batch))
        return self.model.over(self.model.dense(batch.dense_features), sparse).mean(dim=1)


class _Preproc(nn.Module):
    def __init__(self, tables: list[Any], weighted: list[Any], settings: Settings) -> None:
        super().__init__()
        features = [name for table in (*tables, *weighted) for name in table.feature_names]
        if features != ["feature_0", "feature_1", "feature_2", "weighted_feature_0"]:
            raise RecbenchError("sparsenn_preproc needs tables=3 and weighted_tables=1")
        self.model = test_model.TestModelWithPreproc(tables, weighted, META)
        del self.model.dense  # never used

    def forward(self, batch: Batch) -> Any:
        return self.model(_model_input(batch))[1].mean(dim=1)


class _Bags(nn.Module):
    def __init__(self, tables: list[Any], weighted: list[Any], _: Settings) -> None:
        super().__init__()
        self.bags = EmbeddingBagCollection(tables, device=META)
        self.weighted = EmbeddingBagCollection(weighted, True, META) if weighted else None

    def forward(self, batch: Batch) -> Any:
        logits = self.bags(batch.sparse_features).values().mean(dim=1)
        if self.weighted is not None:
            logits = logits + self.weighted(batch.weighted_features).values().mean(dim=1)
        return logits


@torch.fx.wrap
def _sum_by_sample(sequences: Any, features: list[str]) -> Any:
    jagged = [sequences[feature] for feature in features]
    scores = torch.cat([one.values().mean(dim=1) for one in jagged])
    lengths = torch.cat([one.lengths() for one in jagged])
    bags = torch.repeat_interleave(lengths, output_size=scores.size(0))
    return (
        scores.new_zeros(lengths.size(0)).index_add(0, bags, scores).view(len(jagged), -1).mean(0)
    )


class _Sequences(nn.Module):
    def __init__(self, tables: list[Any], _: list[Any], settings: Settings) -> None:
        super().__init__()
        _common_dim(tables, settings)
        self.sequences = EmbeddingCollection(tables, device=META)
        self._features = [name for table in tables for name in table.feature_names]

    def forward(self, batch: Batch) -> Any:
        return _sum_by_sample(self.sequences(batch.sparse_features), self._features)


def _sequential(tables: list[Any], _: list[Any], settings: Settings) -> nn.Module:
    _common_dim(tables, settings)
    return SequenceAttention(EmbeddingCollection(tables, device=META), settings)


_BUILT_IN: dict[str, Callable[[list[Any], list[Any], Settings], nn.Module]] = {
    "dlrm": _DLRM,
    "dlrm_dcn": _DLRM,
    "deepfm": _DeepFM,
    "sparsenn": _SparseNN,
    "sparsenn_mixed": _Mixed,
    "sparsenn_preproc": _Preproc,
    "ebc": _Bags,
    "ec": _Sequences,
    "sequential": _sequential,
}


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Seed torch with 0 within the block, and restore its random state afterwards."""
    accelerators = [device] if DEVICE_TYPES[device.type].accelerator else []
    with torch.random.fork_rng(devices=accelerators):
        torch.manual_seed(0)
        yield


def materialise(model: nn.Module, device: torch.device) -> nn.Module:
    """Move the whole model to `device`, and initialise the tables that were on the meta device."""
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
            module.to_empty(device=device)
            set_collection_device(module, device)
            module.reset_parameters()
    return model.to(device)
