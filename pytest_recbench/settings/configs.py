"""Read config files as a layer of settings, and build their JSON Schema for editors.

A file may use recbench's own settings, or the YAML layout of TorchRec's benchmark.
"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.settings import communication, groups, torchrec_layout
from pytest_recbench.settings.choices import BUILT_IN
from pytest_recbench.settings.documents import is_misspelt, read_document
from pytest_recbench.settings.layers import Layer, anchored, parse_layer
from pytest_recbench.settings.vocabulary import Settings

_KEYS = [*Settings.model_fields, *torchrec_layout.SECTIONS]


@dataclass(frozen=True)
class ConfigFile:
    """The settings that a config file gives, and what in it could not be used."""

    layer: Layer
    ignored: str
    """Text that lists the TorchRec keys which have no meaning here."""
    unsupported: list[str]
    """Features that the file asks for and recbench lacks. With any, its tests do not run."""


def read_config(path: Path) -> ConfigFile:
    document = read_document(path)
    if not isinstance(document, dict) or not document:
        raise RecbenchError(f"{path}: expected settings, as in `model: dlrm`, and found none")
    document.pop("$schema", None)
    unknown_sections = _take_unknown_sections(document)
    for key, value in document.items():
        if key == "config":
            raise RecbenchError(f"{path}: a config file cannot name another with `config`")
        if key not in _KEYS:
            raise RecbenchError(f"{path}: {unknown_name('setting', key, _KEYS)}")
        if value is None and key not in torchrec_layout.SECTIONS:
            raise RecbenchError(f"{path}: {key} has no value; give it one, or remove it")
    sections = {key: document.pop(key) for key in torchrec_layout.SECTIONS if key in document}
    translated = torchrec_layout.translate(sections, str(path))
    layer = parse_layer({**translated.values, **document}, str(path))
    lacking = [f"{name}: a section that recbench does not know" for name in unknown_sections]
    return ConfigFile(
        anchored(layer, path.parent),
        _by_section(translated.ignored),
        lacking + translated.unsupported,
    )


def _take_unknown_sections(document: dict[str, Any]) -> list[str]:
    """Remove the unknown sections of a file in TorchRec's layout, and return their names.

    Unless it looks like a typo, such a section is an unsupported feature and not an error.
    """
    if document.keys().isdisjoint(torchrec_layout.SECTIONS):
        return []
    unknown = [key for key in document if str(key)[:1].isupper() and not is_misspelt(key, _KEYS)]
    return [key for key in unknown if document.pop(key) is not None]


def _by_section(paths: list[str]) -> str:
    """Format dotted keys grouped by section, as in `RunOptions (name, loglevel)`."""
    sections: dict[str, list[str]] = {}
    for section, _, key in (path.rpartition(".") for path in paths):
        sections.setdefault(section, []).append(key)
    return "; ".join(f"{section} ({', '.join(keys)})" for section, keys in sections.items())


def looks_like_config(document: Any) -> bool:
    """Return whether a document has a key that is, or nearly is, a setting or a section.

    Other tools' files may be named bench_*.json too.
    """
    keys = list(document)[: len(_KEYS)] if isinstance(document, Mapping) else []
    return any(difflib.get_close_matches(key, _KEYS, 1, cutoff=0.8) for key in keys)


def config_schema() -> dict[str, Any]:
    whole = TypeAdapter(Settings).json_schema()
    definitions, settings = whole["$defs"], whole["properties"]
    del settings["config"]
    for name, full in definitions.items():
        group = getattr(groups, name, None) or getattr(communication, name)
        short = full["properties"][group.short_for] if group.short_for else {"type": "null"}
        definitions[name] = {"anyOf": [short, full]}
    settings["model"] = {"anyOf": [{"enum": list(BUILT_IN)}, {"type": "string"}]}
    settings["compile"] = {"anyOf": [settings["compile"], {"type": "boolean"}]}
    settings["metrics"] = {"anyOf": [settings["metrics"], settings["metrics"]["items"]]}
    swept = {
        name: {"anyOf": [one, {"type": "array", "items": one, "minItems": 1}]}
        for name, one in settings.items()
    }
    swept |= {name: settings[name] for name in ("versus", "writes")}
    swept["size"]["anyOf"].append(TypeAdapter(communication.SizeRange).json_schema())
    sections = {name: {"type": ["object", "null"]} for name in torchrec_layout.SECTIONS}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "pytest-recbench config",
        "type": "object",
        "properties": {"$schema": {"type": "string"}, **swept, **sections},
        "additionalProperties": False,
        "$defs": definitions,
    }
