"""The models that the `model` setting can name."""

from collections.abc import Callable
from typing import Any, TypeVar

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.settings.values import plain_name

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
    """Lets `model=name` build with the decorated `factory(tables, settings)`.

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
    """Identifies a factory in a way that stays equal when its module is imported again."""
    return factory.__module__, getattr(factory, "__qualname__", "")


def model_name(value: Any) -> str:
    known = [*BUILT_IN, *REGISTERED]
    if plain_name(value) not in known:
        raise ValueError(unknown_name("model", value, known))
    return plain_name(value)
