"""Whether a plan is what was asked for, and would run as it says."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import ShardingPlan

from pytest_recbench.errors import RecbenchError, UnsupportedError
from pytest_recbench.records.device_types import DEVICE_TYPES
from pytest_recbench.settings.tables import table_specs
from pytest_recbench.settings.vocabulary import Settings

_REDUCE_SCATTERED = ("row_wise", "table_row_wise", "grid_shard")
_BY_HOST = ("table_row_wise", "table_column_wise", "grid_shard")


def planned_tables(plan: ShardingPlan) -> Iterator[tuple[str, Any]]:
    for tables in plan.plan.values():
        yield from tables.items()


def check_constraints(plan: ShardingPlan, wanted: Mapping[str, ParameterConstraints]) -> None:
    for name, planned in planned_tables(plan):
        constraint = wanted.get(name, ParameterConstraints())
        for got, asked in (
            (planned.sharding_type, constraint.sharding_types),
            (planned.compute_kernel, constraint.compute_kernels),
        ):
            if asked and got not in asked:
                raise RecbenchError(
                    f"the plan makes table {name} {got}, but the test asks for "
                    f"{' or '.join(asked)}. Change the plan, or the setting or constraint."
                )


def check_can_run(
    plan: ShardingPlan, settings: Settings, per_host: int, *, built_in: bool, on_gpus: bool
) -> None:
    """Refuse a plan that would not run as the settings say.

    In most of these cases TorchRec would do something else, with at most a line in its log.
    """
    halved = {s.name for s in table_specs(settings) if s.dtype == "fp16"} if built_in else set()
    variable = built_in and settings.variable_batch
    limited = not DEVICE_TYPES[settings.device].embeddings.full_variable_batch
    if variable and limited:
        _check_one_kernel_a_rank(plan, settings)
    layout = settings.planner.local_world_size
    for name, planned in planned_tables(plan):
        kind = planned.sharding_type
        if planned.compute_kernel == "key_value" and not _has_key_value_store():
            raise UnsupportedError(
                f"kernel key_value, for table {name}, needs an FBGEMM that was built with RocksDB, "
                "and the published wheels are not. Use fused_uvm_caching, or build FBGEMM so"
            )
        if settings.comm_dtype in ("fp8", "mx4") and kind in _REDUCE_SCATTERED:
            obstacle = f"comm_dtype {settings.comm_dtype}"
        elif name in halved and planned.compute_kernel == "dense":
            obstacle = "dtype fp16"
        elif variable and kind == "grid_shard":
            obstacle = "variable_batch"
        elif variable and limited and kind in (*_REDUCE_SCATTERED, "data_parallel"):
            obstacle = f"variable_batch on {settings.device}"
        elif layout not in (None, per_host) and (kind in _BY_HOST or on_gpus):
            # TorchRec takes a shard's GPU to be its rank modulo the layout.
            obstacle = f"a planned local_world_size of {layout}, which is not the real one,"
        else:
            continue
        raise UnsupportedError(f"{obstacle} cannot run with {kind}, for table {name}")


def _has_key_value_store() -> bool:
    try:
        return bool(torch.classes.fbgemm.EmbeddingRocksDBWrapper)
    except RuntimeError:
        return False


def _check_one_kernel_a_rank(plan: ShardingPlan, settings: Settings) -> None:
    kinds = {spec.name: (spec.dtype, spec.pooling) for spec in table_specs(settings)}
    first: dict[tuple[str, str, int], str] = {}
    for path, tables in plan.plan.items():
        for name, planned in tables.items():
            for rank in planned.ranks or ():
                other = first.setdefault((path, planned.sharding_type, rank), name)
                if kinds[other] != kinds[name]:
                    raise UnsupportedError(
                        f"variable_batch on {settings.device} cannot run with tables of several "
                        f"dtypes or poolings on one rank, such as {other} and {name}"
                    )
