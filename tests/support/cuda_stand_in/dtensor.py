"""DTensor works out shapes on fake tensors, which must not be taken for the GPU's."""

from .operators import unseen
from .tensors import shown_as_on_the_host


def install(module):
    plain = module.ShardingPropagator._propagate_tensor_meta_non_cached

    def propagate(*args, **kwargs):
        with shown_as_on_the_host(), unseen():
            return plain(*args, **kwargs)

    module.ShardingPropagator._propagate_tensor_meta_non_cached = propagate
