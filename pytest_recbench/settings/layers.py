"""Settings from several places, merged by precedence and expanded into sweeps."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from pytest_recbench.errors import RecbenchError
from pytest_recbench.redaction import ARGUMENT_SETTINGS, masked_arguments, redact
from pytest_recbench.settings.communication import SizeRange, size_label
from pytest_recbench.settings.groups import Group
from pytest_recbench.settings.vocabulary import LIST_VALUED, Settings, adapter, validate

MAX_SWEEP = 10_000
_MERGED_BY_KEY = ("tolerance", "limits", "env")
Layer = dict[str, Any]
"""The settings from one source, by name. Each value is validated, and may be a `Sweep`."""


@dataclass(frozen=True)
class Sweep:
    """Several values of one setting, each of which makes a test of its own."""

    values: tuple[Any, ...]


def parse_layer(values: Mapping[str, Any], source: str) -> Layer:
    """Validate settings, and turn lists into sweeps. `source` names their origin in errors."""
    return {name: _parse_value(name, value, source) for name, value in values.items()}


def _parse_value(name: str, value: Any, source: str) -> Any:
    if name == "size" and isinstance(value, Mapping):
        value = validate(name, value, source, TypeAdapter(SizeRange)).sizes()
    several = isinstance(value, list | tuple | range) and name not in ("versus", "writes")
    if several and name in LIST_VALUED:
        several = bool(value) and all(isinstance(item, list | tuple) for item in value)
    if not several:
        return validate(name, value, source)
    if not 0 < len(value) <= MAX_SWEEP:
        raise RecbenchError(f"{source}: a sweep of {name} needs 1 to {MAX_SWEEP:,} values")
    values = tuple(validate(name, item, source) for item in value)
    if len({_label(name, item) for item in values}) < len(values):
        raise RecbenchError(
            f"{source}: {name}={redact(repr(value))} repeats a value; list each once"
        )
    return Sweep(values)


def parse_assignments(lines: Iterable[str], source: str) -> Layer:
    """Parse `KEY=VALUE` lines, where a value may be `[a, b]` or `{key: value}`."""
    layers = []
    for line in lines:
        name, equals, text = (part.strip() for part in line.partition("="))
        if not (name and equals and text):
            raise RecbenchError(f"{source}: expected KEY=VALUE, got {redact(line)!r}")
        try:
            # BaseLoader keeps every scalar as text; the vocabulary knows the types.
            value = yaml.load(text, yaml.BaseLoader) if text[0] in "[{\"'" else text
        except (yaml.YAMLError, RecursionError):
            raise RecbenchError(
                f"{source}: cannot read {redact(text)!r}; write a value, [a, b] or {{key: value}}"
            ) from None
        layers.append(parse_layer({name: value}, source))
    return merge(layers)


def anchored(layer: Layer, folder: Path) -> Layer:
    """Return the layer with its relative paths resolved against `folder`."""

    def anchor(name: str, value: Any) -> Any:
        if isinstance(value, Sweep):
            return Sweep(tuple(anchor(name, one) for one in value.values))
        if name == "writes":
            return tuple(os.path.join(folder, os.path.expanduser(one)) for one in value)  # noqa: PTH111, PTH118
        return folder / value.expanduser() if isinstance(value, Path) else value

    return {name: anchor(name, value) for name, value in layer.items()}


def merge(layers: Iterable[Layer]) -> Layer:
    """Merge layers so that later ones win. `tolerance`, `limits` and `env` merge key by key."""
    merged: Layer = {}
    for layer in layers:
        for name, value in layer.items():
            below = merged.get(name)
            both_by_key = name in _MERGED_BY_KEY and {type(below), type(value)} == {dict}
            merged[name] = {**merged[name], **value} if both_by_key else value
    return merged


def override(layer: Layer, overrides: Layer) -> Layer:
    """Like `merge`, but keep an overridden sweep in the test id, so that its baseline is found."""
    merged = merge([layer, overrides])
    for name, value in overrides.items():
        if isinstance(layer.get(name), Sweep) and not isinstance(value, Sweep):
            merged[name] = Sweep((value,))
    return merged


def combinations(layer: Layer) -> dict[str, Layer]:
    """Return each combination of swept values, by parameter id. Empty when nothing is swept."""
    names = [name for name in Settings.model_fields if isinstance(layer.get(name), Sweep)]
    if not names:
        return {}
    count = math.prod(len(layer[name].values) for name in names)
    if count > MAX_SWEEP:
        raise RecbenchError(
            f"sweeping {', '.join(names)} makes {count:,} tests; the limit is {MAX_SWEEP:,}"
        )
    return {
        "-".join(map(_label, names, values)): dict(zip(names, values, strict=True))
        for values in itertools.product(*(layer[name].values for name in names))
    }


def _label(name: str, value: Any) -> str:
    """Return the part of a test id that stands for one swept value."""
    if name == "tables" and isinstance(value, dict):
        return (
            f"tables:{len(value)}x{hashlib.sha256(adapter(name).dump_json(value)).hexdigest()[:6]}"
        )
    if name in ARGUMENT_SETTINGS:
        value = tuple(masked_arguments(adapter(name).dump_python(value, mode="json")))
    if name == "size":
        return size_label(value)
    if isinstance(value, Group):
        options = [f"{key}:{_text(item)}" for key, item in value.given().items()]
        return "+".join([getattr(value, value.short_for or ""), *options])
    if isinstance(value, dict):
        return "+".join(f"{key}:{item:g}" for key, item in sorted(value.items()))
    if isinstance(value, Path):
        return value.stem
    # A colon, because `-k` accepts it and refuses an equals sign.
    return value if isinstance(value, str) else f"{name}:{_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, Group):
        return _label("", value)
    if isinstance(value, tuple) and value and isinstance(value[0], tuple):
        return "/".join(map(_text, value))
    if isinstance(value, tuple):
        return "+".join(map(_text, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value)
