"""Simulated FBGEMM lookups: placeholder results, at the cost that TorchRec's planner estimates."""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.types import CacheParams

from pytest_recbench._compat import dispatch
from pytest_recbench.errors import RecbenchError
from pytest_recbench.simulation.capture.interceptor import Interceptor
from pytest_recbench.simulation.capture.placeholders import placeholder
from pytest_recbench.simulation.capture.planning import cache_share
from pytest_recbench.simulation.graph import Node
from pytest_recbench.simulation.hardware import Hardware

_META = torch.device("meta")
_MILLISECONDS = 1000
"""Milliseconds in a second. The planner works in milliseconds."""
_SORTING_BYTES = 48
"""Scratch bytes per id for the backward pass's sort, in FBGEMM's `transpose_embedding_input`."""
_WITH_SYNCED_STATE = (EmbOptimType.EXACT_ADAGRAD, EmbOptimType.EXACT_ROWWISE_ADAGRAD)
"""The optimizers that are not replaced by SGD, since `DMPCollection.sync` sends their state."""
# These are dropped, as FBGEMM has few optimizers on CPU. The real one's memory comes from the plan.
_OPTIMIZER_ARGUMENTS = ("optimizer", "weight_decay_mode", "counter_based_regularization")


@dataclass(frozen=True)
class _Call:
    """One lookup: the shape of its result, and its estimated seconds forward and backward."""

    interceptor: Interceptor
    shape: tuple[int, ...]
    dtype: torch.dtype
    forward: float
    backward: float
    dense: bool


class _Lookup(torch.autograd.Function):
    """Takes the place of FBGEMM's kernel in autograd, and adds a node for each direction."""

    @staticmethod
    def forward(ctx: Any, call: _Call, table: Any, ids: Any, offsets: Any, weights: Any) -> Any:
        with dispatch.modes_disabled():
            output = placeholder(call.shape, call.dtype)
        ctx.call = call
        ctx.save_for_backward(table, ids, offsets, weights)
        inputs = [
            t for t in (table if call.dense else None, ids, offsets, weights) if t is not None
        ]
        node = Node(kind="lookup", name="lookup", estimate=call.forward)
        call.interceptor.note(node, inputs, [output])
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        call, (table, ids, offsets, weights) = ctx.call, ctx.saved_tensors
        with dispatch.modes_disabled():
            of_table = placeholder(table.shape, table.dtype) if call.dense else None
            of_weights = (
                placeholder(weights.shape, weights.dtype) if ctx.needs_input_grad[4] else None
            )
        node = Node(kind="lookup", name="lookup_backward", estimate=call.backward)
        node.scratch = _SORTING_BYTES * ids.numel()
        outputs = [tensor for tensor in (of_table, of_weights) if tensor is not None]
        call.interceptor.note(node, [*gradients, ids, offsets], outputs)
        return None, of_table, None, None, of_weights


def install(interceptor: Interceptor, hardware: Hardware) -> None:
    """Replace TorchRec's embedding kernels with simulated ones, for the rest of the process."""

    def forward(kernel: Any, features: Any, vbe_output: Any = None, *_: Any, **__: Any) -> Any:
        if vbe_output is not None:
            raise RecbenchError(
                "cannot simulate fbgemm's variable-batch lookups into one shared output: this "
                "rank has tables of several dtypes or poolings"
            )
        ids, offsets, module = features.values(), features.offsets(), kernel.emb_module
        weights = features.weights_or_none()
        with dispatch.modes_disabled():
            call = _describe(kernel, features, interceptor, hardware)
        table = module.weights if call.dense else module.placeholder_autograd_tensor
        return _Lookup.apply(call, table, ids, offsets, weights)  # type: ignore[no-untyped-call]

    BaseBatchedEmbeddingBag.forward = BaseBatchedEmbedding.forward = forward
    construct = SplitTableBatchedEmbeddingBagsCodegen.__init__

    @functools.wraps(construct)
    def with_a_cpu_optimizer(module: Any, *args: Any, **kwargs: Any) -> None:
        kept = {name: value for name, value in kwargs.items() if name not in _OPTIMIZER_ARGUMENTS}
        synced = kwargs.get("optimizer") in _WITH_SYNCED_STATE
        optimizer = kwargs["optimizer"] if synced else EmbOptimType.EXACT_SGD
        construct(module, *args, **kept, optimizer=optimizer)
        states = [state for table in module.split_optimizer_states() for state in table]
        interceptor.leave_to_the_plan([*module.split_embedding_weights(), *states])

    SplitTableBatchedEmbeddingBagsCodegen.__init__ = with_a_cpu_optimizer


def _describe(kernel: Any, features: Any, interceptor: Interceptor, hardware: Hardware) -> _Call:
    config, pooled = kernel.config, isinstance(kernel, BaseBatchedEmbeddingBag)
    tables = [table for table in config.embedding_tables for _ in table.feature_names]
    bags = features.stride_per_key()
    ends = features.offsets()[[0, *accumulate(bags)]].tolist()
    if ends[-1] != features.values().numel():
        raise RecbenchError(
            f"cannot simulate the lookup in {tables[0].name}: the lengths of its bags come from "
            "values that a simulation does not compute"
        )
    if not pooled:
        shape: tuple[int, ...] = (ends[-1], tables[0].local_cols)
    elif features.variable_stride_per_key():
        shape = (sum(n * table.local_cols for n, table in zip(bags, tables, strict=True)),)
    else:
        shape = (features.stride(), config.dim_sum())
    loads = list(zip(tables, bags, [end - start for start, end in pairwise(ends)], strict=True))
    times = _estimate(loads, config, pooled, hardware) if interceptor.recording else (0.0, 0.0)
    dtype = SparseType.from_int(kernel.emb_module.output_dtype).as_dtype()
    return _Call(interceptor, shape, dtype, *times, dense=config.compute_kernel.value == "dense")


def _estimate(
    loads: list[tuple[Any, int, int]], config: Any, pooled: bool, hardware: Hardware
) -> tuple[float, float]:
    """Return the planner's forward and backward seconds, for each (table, bags, ids) in `loads`."""
    configs: list[Any] = []
    constraints = {}
    for table, bags, ids in (load for load in loads if load[1]):
        name, kernel = f"t{len(configs)}", table.compute_kernel.value
        kind = EmbeddingBagConfig if pooled else EmbeddingConfig
        rows = max(1, table.local_rows)
        configs.append(kind(rows, table.local_cols, name, table.data_type, [name]))
        prefetch = bool((table.fused_params or {}).get("prefetch_pipeline"))
        constraints[name] = ParameterConstraints(
            sharding_types=["data_parallel" if kernel == "dense" else "table_wise"],
            compute_kernels=[kernel],
            pooling_factors=[max(ids, 1) / bags],
            batch_sizes=[bags],
            cache_params=CacheParams(load_factor=cache_share(table), prefetch_pipeline=prefetch),
        )
    if not configs:
        return 0.0, 0.0
    if pooled:
        module = EmbeddingBagCollection(configs, config.is_weighted, _META)
    else:
        module = EmbeddingCollection(configs, _META)
    topology = Topology(
        world_size=1,
        compute_device=hardware.device,
        hbm_mem_bw=hardware.memory_bandwidth / _MILLISECONDS,
        ddr_mem_bw=hardware.memory_bandwidth / _MILLISECONDS,
        hbm_to_ddr_mem_bw=hardware.host_bandwidth / _MILLISECONDS,
    )
    sharder = EmbeddingBagCollectionSharder() if pooled else EmbeddingCollectionSharder()
    options = EmbeddingEnumerator(topology, 1, constraints).enumerate(module, [sharder])
    perfs = [option.shards[0].perf for option in options]
    return (
        sum(perf.fwd_compute for perf in perfs) / _MILLISECONDS,
        sum(perf.bwd_compute for perf in perfs) / _MILLISECONDS,
    )


def install_zch(interceptor: Interceptor) -> None:
    """Patch managed collisions (ZCH) to run in a simulation, for the rest of the process."""
    construct = ShardedManagedCollisionCollection.__init__

    @functools.wraps(construct)
    def reading_ids(*args: Any, **kwargs: Any) -> None:
        interceptor.needs_ids = True
        construct(*args, **kwargs)

    ShardedManagedCollisionCollection.__init__ = reading_ids
    # It clears the optimizer state of evicted rows, with a kernel that only CUDA has.
    SplitTableBatchedEmbeddingBagsCodegen.reset_embedding_weight_momentum = lambda *_, **__: None
