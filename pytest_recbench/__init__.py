"""Keep distributed recommender training from getting slower.

Ranks import this package before pytest starts, hence: PYTEST_DONT_REWRITE
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pytest_recbench.ticking import tick
from pytest_recbench.version import __version__

if TYPE_CHECKING:
    from pytest_recbench.api import run
    from pytest_recbench.errors import RecbenchError
    from pytest_recbench.rank.benchmark import Recbench
    from pytest_recbench.records.measurement import Measurement
    from pytest_recbench.settings.choices import register_model

__all__ = [
    "Measurement",
    "Recbench",
    "RecbenchError",
    "__version__",
    "register_model",
    "run",
    "tick",
]

_HOMES = {
    "Measurement": "records.measurement",
    "Recbench": "rank.benchmark",
    "RecbenchError": "errors",
    "register_model": "settings.choices",
    "run": "api",
}
"""The module of each public name. It is imported on first use, so this package loads no torch."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
