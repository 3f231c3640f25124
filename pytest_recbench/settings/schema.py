"""A JSON Schema of config files, for editors."""

from typing import Any

from pydantic import TypeAdapter

from pytest_recbench.settings import communication, groups, torchrec_layout
from pytest_recbench.settings.registry import BUILT_IN
from pytest_recbench.settings.vocabulary import Settings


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
