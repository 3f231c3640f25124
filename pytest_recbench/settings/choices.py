"""The names that settings accept, and the registry of models for the `model` setting.

The spellings that TorchRec and FBGEMM use are accepted as aliases.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.settings.values import choice, plain_name

_Sharding = Literal[
    "auto",
    "table_wise",
    "row_wise",
    "column_wise",
    "data_parallel",
    "table_row_wise",
    "table_column_wise",
    "grid_shard",
]
Sharding = Annotated[_Sharding, choice("sharding", _Sharding)]
_Kernel = Literal["auto", "fused", "dense", "fused_uvm", "fused_uvm_caching", "key_value"]
Kernel = Annotated[
    _Kernel, choice("kernel", _Kernel, uvm="fused_uvm", uvm_caching="fused_uvm_caching")
]
_FLOATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_DataType = Literal["fp32", "fp16", "bf16"]
DataType = Annotated[_DataType, choice("dtype", _DataType, **_FLOATS)]
_ElementType = Literal[_DataType, "fp64", "int8", "uint8", "int32", "int64"]
ElementType = Annotated[_ElementType, choice("dtype", _ElementType, float64="fp64", **_FLOATS)]
_CommType = Literal["fp32", "fp16", "bf16", "fp8", "mx4"]
CommType = Annotated[_CommType, choice("comm_dtype", _CommType, **_FLOATS)]
_Quantization = Literal["fp16", "int8", "int4", "int2"]
Quantization = Annotated[_Quantization, choice("quantize", _Quantization, float16="fp16")]
_Pooling = Literal["sum", "mean", "none"]
Pooling = Annotated[_Pooling, choice("pooling", _Pooling)]
_ZchName = Literal["none", "sorted", "hashed"]
ZchName = Annotated[
    _ZchName,
    choice(
        "zch",
        _ZchName,
        sort_zch="sorted",
        mp_zch="hashed",
        **dict.fromkeys(["false", "no", "off"], "none"),
    ),
]
_Eviction = Literal["lru", "lfu", "distance_lfu", "ttl", "none"]
Eviction = Annotated[
    _Eviction, choice("eviction", _Eviction, lru_eviction="lru", single_ttl_eviction="ttl")
]
_DenseSharding = Literal["ddp", "fsdp2"]
DenseSharding = Annotated[_DenseSharding, choice("dense_sharding", _DenseSharding, fsdp="fsdp2")]
_Distribution = Literal["uniform", "zipf"]
Distribution = Annotated[_Distribution, choice("distribution", _Distribution)]
_BagLengths = Literal["fixed", "ragged"]
BagLengths = Annotated[_BagLengths, choice("bag_lengths", _BagLengths)]
_Compiler = Literal["none", "torchscript", "inductor", "aot_eager"]
Compiler = Annotated[
    _Compiler,
    choice(
        "compile",
        _Compiler,
        **dict.fromkeys(["true", "yes", "on"], "inductor"),
        **dict.fromkeys(["false", "no", "off"], "none"),
        **dict.fromkeys(["jit", "script"], "torchscript"),
    ),
]
_PipelineName = Literal[
    "plain", "base", "sparse_dist", "lite", "fused", "semi_sync", "prefetch", "eval", "eval_fused"
]
PipelineName = Annotated[
    _PipelineName,
    choice(
        "pipeline",
        _PipelineName,
        none="plain",
        sparse="sparse_dist",
        sparse_lite="lite",
        sparse_dist_lite="lite",
        semi="semi_sync",
        eval_sdd="eval",
    ),
]
_SparseOptimizerName = Literal[
    "sgd",
    "adagrad",
    "rowwise_adagrad",
    "adam",
    "partial_rowwise_adam",
    "lamb",
    "partial_rowwise_lamb",
    "lars_sgd",
]
SparseOptimizerName = Annotated[
    _SparseOptimizerName,
    choice(
        "optimizer",
        _SparseOptimizerName,
        exact_sgd="sgd",
        exact_adagrad="adagrad",
        exact_rowwise_adagrad="rowwise_adagrad",
        row_wise_adagrad="rowwise_adagrad",
    ),
]
_DenseOptimizerName = Literal["sgd", "adagrad", "adam", "adamw", "rmsprop"]
DenseOptimizerName = Annotated[_DenseOptimizerName, choice("dense optimizer", _DenseOptimizerName)]
_Proposer = Literal["auto", "greedy", "uniform", "grid_search", "dynamic_programming"]
Proposer = Annotated[_Proposer, choice("proposer", _Proposer)]
_Partitioner = Literal["greedy_perf", "memory_balanced"]
Partitioner = Annotated[_Partitioner, choice("partitioner", _Partitioner, greedy="greedy_perf")]
_LookupStream = Literal["data_dist", "new", "current"]
LookupStream = Annotated[_LookupStream, choice("stream", _LookupStream)]
_RecMetric = Literal[
    "ne",
    "auc",
    "auprc",
    "calibration",
    "ctr",
    "mse",
    "mae",
    "accuracy",
    "precision",
    "recall",
    "weighted_avg",
]
RecMetric = Annotated[_RecMetric, choice("TorchRec metric", _RecMetric)]
BUILT_IN = (
    "dlrm",
    "dlrm_dcn",
    "deepfm",
    "sparsenn",
    "sparsenn_mixed",
    "sparsenn_preproc",
    "ebc",
    "ec",
    "sequential",
)
REGISTERED: dict[str, Callable[..., Any]] = {}
_Factory = TypeVar("_Factory", bound=Callable[..., Any])


def register_model(name: str) -> Callable[[_Factory], _Factory]:
    """Register the decorated `factory(tables, settings)` as the builder for `model=name`.

    It gets TorchRec's table configs, and returns a module that maps a batch to one logit for each
    sample. Its embedding collections belong on the meta device.
    """
    if not isinstance(name, str) or not name.isidentifier() or name != plain_name(name):
        raise RecbenchError(f'use @register_model("a_name"), in lower case, and not {name!r}')

    def register(factory: _Factory) -> _Factory:
        earlier = REGISTERED.get(name, factory)
        if name in BUILT_IN or _origin(earlier) != _origin(factory):
            raise RecbenchError(f"there is a model named {name!r} already; choose another name")
        REGISTERED[name] = factory
        return factory

    return register


def _origin(factory: Callable[..., Any]) -> tuple[str, str]:
    """Return a key for a factory that stays equal when its module is imported again."""
    return factory.__module__, getattr(factory, "__qualname__", "")


def model_name(value: Any) -> str:
    """Validate and normalise the name of a built-in or registered model."""
    known = [*BUILT_IN, *REGISTERED]
    if plain_name(value) not in known:
        raise ValueError(unknown_name("model", value, known))
    return plain_name(value)
