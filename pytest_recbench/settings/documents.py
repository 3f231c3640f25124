"""Read YAML and JSON files as plain data, and track which of a config's keys were used.

YAML's scalars stay text, since the settings' validators know their types.
"""

import difflib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from pytest_recbench.errors import RecbenchError, unknown_name
from pytest_recbench.records.files import unique_keys

MAX_BYTES = 2**20
MAX_VALUES = 200_000
"""The most values in a YAML file after expanding aliases, which can make a short file huge."""
_MAX_DEPTH = 100
_TOO_DEEP = "it is nested too deeply, or refers to itself"
_TOO_LARGE = f"it expands to more than the limit of {MAX_VALUES:,} values"
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_adapter = cache(TypeAdapter)


def read_document(path: Path) -> Any:
    try:
        size = path.stat().st_size
        if size > MAX_BYTES or not path.is_file():
            limit = f"has {size:,} bytes, and the limit is {MAX_BYTES:,}"
            raise ValueError(f"it {limit if path.is_file() else 'is not a file'}")
        raw = path.read_bytes()
        if path.suffix.lower() == ".json":
            return json.loads(raw, object_pairs_hook=unique_keys)
        return _from_yaml(raw)
    except OSError as error:
        raise RecbenchError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise RecbenchError(f"{path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise RecbenchError(f"{path}: {error}") from None


def _from_yaml(raw: bytes) -> Any:
    try:
        _check_size(raw)
        root = yaml.compose(raw, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        mark, last = error.problem_mark, len(raw.splitlines())
        line = f"line {min(mark.line + 1, last)}: " if mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ValueError(f"{line}{problem}") from None
    except yaml.YAMLError as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{reason}. Save it as UTF-8") from None
    return root and _Expansion().value(root)


def _check_size(raw: bytes) -> None:
    """Reject oversized YAML before any node is built: deep nesting overflows libyaml's C stack."""
    depth = values = 0
    for event in yaml.parse(raw, yaml.CSafeLoader):
        values += isinstance(event, yaml.NodeEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if values > MAX_VALUES or depth > _MAX_DEPTH:
            raise ValueError(_TOO_LARGE if values > MAX_VALUES else _TOO_DEEP)


class _Expansion:
    """Turns YAML nodes into plain values, and counts them so that aliases cannot run away."""

    def __init__(self) -> None:
        self._count = 0

    def value(self, node: yaml.Node) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise ValueError(_TOO_LARGE)
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise ValueError(f"{_line(node)}: the tag {node.tag} is not supported")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        return None if node.tag == _NULL else node.value

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, item in node.value:
            value = self.value(item)
            if key.tag == _MERGE:
                bases = value if isinstance(value, list) else [value]
                for base in bases:
                    if not isinstance(base, dict):
                        raise ValueError(f"{_line(key)}: only a mapping can be merged")
                    inherited = {**base, **inherited}
            elif not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{_line(key)}: a key must be a name")
            elif key.value in own:
                raise ValueError(f"{_line(key)}: the key {key.value!r} is given twice; keep one")
            else:
                own[key.value] = value
        return {**inherited, **own}


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"


def is_misspelt(key: object, known: Iterable[str]) -> bool:
    return bool(difflib.get_close_matches(str(key), list(known), 1, cutoff=0.85))


@dataclass
class Translation:
    """The settings read so far from a file in TorchRec's layout, and the keys left unused."""

    source: str
    values: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)


class Section:
    """A context manager for reading one mapping of a TorchRec config, accounting for every key.

    Each key is taken, ignored, or refused as unsupported. On exit, any other key is refused too,
    since TorchRec gains keys with every feature. One that looks like a typo of a known key raises.
    """

    def __init__(self, translation: Translation, path: str, content: Any) -> None:
        self._translation = translation
        self._path = path
        self._known: set[str] = set()
        if not isinstance(content, Mapping | None):
            raise RecbenchError(f"{translation.source}: {path} must hold keys and values")
        self._content = {key: value for key, value in (content or {}).items() if value is not None}

    def __enter__(self) -> "Section":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        for key in sorted(self._content.keys() - self._known, key=str):
            if is_misspelt(key, self._known):
                problem = unknown_name("key", key, self._known)
                raise RecbenchError(f"{self._translation.source}: {self._path}: {problem}")
            self.refuse(key, "a key that recbench does not know")

    def keys(self) -> list[str]:
        return list(self._content)

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return the key's value validated as type `kind`, or `default` if it is absent."""
        self._known.add(key)
        if key not in self._content:
            return default
        try:
            return _adapter(kind).validate_python(self._content[key])
        except ValidationError as error:
            raise self.error(key, error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def supported(self, key: str, kind: Any, default: Any = None) -> Any:
        """Like `take`, but record an invalid value as unsupported, since TorchRec may know it."""
        try:
            return self.take(key, kind, default)
        except RecbenchError as error:
            self.refuse(key, f"{self._content[key]!r} ({str(error).rpartition(': ')[2]})")
            return default

    def section(self, key: str, content: Any = None) -> "Section":
        """Return the nested section at `key`, or one that holds `content` if that is given."""
        content = self.take(key, Any) if content is None else content
        return Section(self._translation, f"{self._path}.{key}", content)

    def ignore(self, keys: Iterable[str]) -> None:
        """Record those of `keys` that are present as having no effect."""
        for key in keys:
            if self.take(key, Any) is not None:
                self._translation.ignored.append(f"{self._path}.{key}")

    def refuse(self, key: str, feature: str) -> None:
        """Record that `key` asks for an unsupported feature."""
        self._known.add(key)
        self._translation.unsupported.append(f"{self._path}.{key}: {feature}")

    def lacks(self, key: str, feature: str, kind: Any = Any, default: Any = None) -> None:
        """Refuse `key` unless it is empty or equals `default`, which turns the feature off."""
        if self.take(key, kind, default) not in (default, {}, []):
            self.refuse(key, feature)

    def error(self, key: str, reason: str) -> RecbenchError:
        return RecbenchError(f"{self._translation.source}: {self._path}.{key}: {reason}")
