"""Private attributes of TorchRec's objects. This module does not import TorchRec."""

from collections.abc import Sequence
from typing import Any


class AccumulablePipeline:
    """A base class that lets `GradientAccumulationWrapper` wrap one of recbench's pipelines.

    The wrapper puts its own optimizer into a private attribute, which `optimizer` reads.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    @property
    def optimizer(self) -> Any:
        return self._optimizer


def batch_loading_thread(pipeline: object) -> Any:
    """The thread in which an eval pipeline loads batches. None if there is no such thread."""
    return getattr(pipeline, "_batch_loader", None)


def set_collection_device(collection: Any, device: object) -> None:
    """Change the `device` that an embedding collection reports, which `to_empty` leaves as is."""
    collection._device = device


def table_groups_by_rank(sharding: Any) -> Sequence[Sequence[Any]]:
    """The `GroupedEmbeddingConfig`s that an `EmbeddingSharding` gives to each rank."""
    groups: Sequence[Sequence[Any]] = sharding._grouped_embedding_configs_per_rank
    return groups


def env_of(sharding: Any) -> Any:
    """The `ShardingEnv` that an `EmbeddingSharding` was made for."""
    return sharding._env


def pipelined_modules(pipeline: object) -> int:
    """Return how many sharded modules have their input distribution pipelined."""
    return len(getattr(pipeline, "_pipelined_modules", ()))


def pipeline_is_training(pipeline: object) -> bool:
    """Return whether the pipeline's model is in training mode. True if it has no model."""
    return bool(getattr(getattr(pipeline, "_model", None), "training", True))


def accumulated_steps(wrapper: Any) -> int:
    """How many batches a `GradientAccumulationWrapper` takes for each update."""
    return int(wrapper._config.num_steps) if wrapper._config.is_enabled else 1
