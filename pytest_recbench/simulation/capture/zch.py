"""Managed collisions (ZCH) on a simulated rank."""

import functools
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection

from pytest_recbench.simulation.capture.interceptor import Interceptor


def install(interceptor: Interceptor) -> None:
    """For the rest of the process."""
    construct = ShardedManagedCollisionCollection.__init__

    @functools.wraps(construct)
    def reading_ids(*args: Any, **kwargs: Any) -> None:
        interceptor.needs_ids = True
        construct(*args, **kwargs)

    ShardedManagedCollisionCollection.__init__ = reading_ids
    # It clears the optimizer state of evicted rows, with a kernel that only CUDA has.
    SplitTableBatchedEmbeddingBagsCodegen.reset_embedding_weight_momentum = lambda *_, **__: None
