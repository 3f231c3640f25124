"""Resolves each test's settings from the ini file, options, config files and markers.

Both the controller and the ranks do this.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_recbench.errors import RecbenchError
from pytest_recbench.records.baselines import Criteria
from pytest_recbench.settings import layers
from pytest_recbench.settings.configs import ConfigFile, read_config
from pytest_recbench.settings.layers import Layer, Sweep

SWEEP = "_recbench_sweep"
"""The hidden parameter that holds a test's values of the swept settings."""


@dataclass(frozen=True)
class RunSettings:
    """The run-wide settings: `defaults` yield to a test's own, and `overrides` replace them."""

    defaults: Layer
    overrides: Layer


_RUN_SETTINGS = pytest.StashKey[RunSettings]()
_CONFIGS = pytest.StashKey[dict[Path, ConfigFile]]()


def run_settings(config: pytest.Config) -> RunSettings:
    if _RUN_SETTINGS not in config.stash:
        config.stash[_RUN_SETTINGS] = _run_settings(config, config.getoption)
    return config.stash[_RUN_SETTINGS]


def _run_settings(config: pytest.Config, option: Callable[[str], Any]) -> RunSettings:
    ini = layers.parse_assignments(config.getini("recbench_settings"), "recbench_settings")
    defaults = [layers.anchored(ini, (config.inipath or config.rootpath / "ini").parent)]
    for name in ("tolerance", "budget"):
        if (value := option(f"--recbench-{name}")) is not None:
            defaults.append(layers.parse_layer({name: value}, f"--recbench-{name}"))
    given = layers.parse_assignments(option("--recbench-set") or [], "--recbench-set")
    overrides = layers.anchored(given, config.invocation_params.dir)
    return RunSettings(layers.merge(defaults), overrides)


def configs_read(config: pytest.Config) -> dict[Path, ConfigFile]:
    """Return the cache of the config files that have been read so far, by path."""
    return config.stash.setdefault(_CONFIGS, {})


def _merged(item: pytest.Item, config_file: Path | None, run: RunSettings | None = None) -> Layer:
    run, known = run or run_settings(item.config), configs_read(item.config)
    source = f"@pytest.mark.recbench on {item.name}"
    stack = [run.defaults]
    if config_file:
        if config_file not in known:
            known[config_file] = read_config(config_file)
        stack.append(known[config_file].layer)
    for mark in (mark for node in item.listchain() for mark in node.own_markers):
        if mark.name == "recbench":
            if mark.args:
                raise RecbenchError(f'{source} takes keywords only, such as model="dlrm"')
            stack.append(layers.anchored(layers.parse_layer(mark.kwargs, source), item.path.parent))
    return layers.override(layers.merge(stack), run.overrides)


def _combinations(item: pytest.Item) -> dict[str, Layer]:
    chosen = _merged(item, None).get("config")
    if not isinstance(chosen, Sweep):
        return layers.combinations(_merged(item, chosen))
    # File by file, since each may sweep other settings.
    each = [{**_merged(item, path), "config": Sweep((path,))} for path in chosen.values]
    return {id_: swept for layer in each for id_, swept in layers.combinations(layer).items()}


def parametrize_sweeps(metafunc: pytest.Metafunc) -> None:
    """Parametrize the test with each combination of its swept settings."""
    try:
        combinations = _combinations(metafunc.definition)
    except RecbenchError as error:
        raise pytest.Collector.CollectError(str(error)) from None
    if combinations:
        metafunc.fixturenames.append(SWEEP)
        metafunc.parametrize(SWEEP, combinations.values(), ids=list(combinations))


def explicit_settings(item: pytest.Item) -> Layer:
    """Return the settings given for the test, without the defaults, which depend on the device."""
    swept = item.callspec.params.get(SWEEP, {}) if hasattr(item, "callspec") else {}
    chosen = {**_merged(item, None), **swept}.get("config")
    values = {**_merged(item, None if isinstance(chosen, Sweep) else chosen), **swept}
    for name, value in values.items():
        if isinstance(value, Sweep):
            raise RecbenchError(
                f"{item.name}: a sweep of {name} must be on a test function, class or module that "
                "pytest can parametrize; here, give one value"
            )
    return values


def own_criteria(item: pytest.Item) -> Criteria:
    """Return the test's tolerance, gate and limits from project files, not the command line."""
    config, effective = item.config, explicit_settings(item)
    addopts = " ".join(config.getini("addopts"))
    run = _run_settings(config, lambda name: config.getoption(name) if name in addopts else None)
    own = _merged(item, effective.get("config"), run)
    return Criteria(
        **{
            name: effective[name] if isinstance(own[name], Sweep) else own[name]
            for name in Criteria.model_fields.keys() & own.keys()
        }
    )


def swept_settings(item: pytest.Item) -> list[str]:
    """Return the names of the settings in which the test differs from others of its function."""
    own = item.callspec.params.get(SWEEP, {}) if hasattr(item, "callspec") else {}
    variants = _combinations(item).values() if own else []
    return [name for name in own if any(other.get(name) != own[name] for other in variants)]
