"""Types that parse single settings as people write them: `1e6`, `ROW-WISE`, `5%`, `50ms`."""

import difflib
import math
import os
import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from pytest_recbench import redaction
from pytest_recbench.errors import unknown_name
from pytest_recbench.records.metrics import METRICS, PHASE

LARGEST = 2**53
MAX_CYCLE = 10_000
"""The longest cycle, in steps. Counting alone takes seven cycles, and no budget cuts one short."""
RECORDED_NAME = r"[A-Za-z_][\w./@-]*"
_AMOUNT = re.compile(r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?)\s*(.*?)\s*")
_TENS = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_TIMES = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
# As in nccl-tests, a bare letter is a power of two.
_SIZES = {
    "": 1.0,
    **{f"{prefix}B": size for prefix, size in _TENS.items()},
    **{f"{p}{ending}": 1024.0**n for n, p in enumerate("KMGT", 1) for ending in ("", "iB")},
}
_LOWER_CASE_SIZES = {suffix.lower(): size for suffix, size in _SIZES.items()}


def plain_name(value: Any) -> str:
    """Normalise a name to lower case with underscores."""
    return str(value).strip().lower().replace("-", "_")


def choice(kind: str, choices: Any, **aliases: str) -> BeforeValidator:
    """Return a validator that accepts the names in the `Literal` type `choices`, and aliases."""

    def normalise(value: Any) -> str:
        name = aliases.get(plain_name(value), plain_name(value))
        if name not in get_args(choices):
            raise ValueError(unknown_name(kind, value, get_args(choices)))
        return name

    return BeforeValidator(normalise)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            raise ValueError("expected a number") from None
    return value


def _amount(text: str, suffixes: Mapping[str, float]) -> float | None:
    """Parse a number that ends in one of the unit suffixes. Return None for any other text."""
    found = _AMOUNT.fullmatch(text)
    if not (found and found[2] in suffixes):
        return None
    amount = float(found[1].replace("_", "")) * suffixes[found[2]]
    return amount if math.isfinite(amount) else None


def parse_bytes(value: Any) -> float:
    """Parse a size in bytes. `4M` and `4MiB` are binary, and `4MB` is decimal."""
    if (size := _amount(str(value).lower(), _LOWER_CASE_SIZES)) is None:
        raise ValueError('write a number of bytes, such as 1024 or "4MiB"')
    return round(size, 6)


def metric_name(name: Any) -> str:
    """Validate a metric's name, rejecting only malformed names and typos of built-in ones.

    Which figures a test records is not known until it runs.
    """
    if isinstance(name, str) and (name in METRICS or re.fullmatch(rf"{PHASE}\S.*", name)):
        return name
    if isinstance(name, str) and re.fullmatch(RECORDED_NAME, name) and not built_in_like(name):
        return name
    raise ValueError(unknown_name("metric", name, METRICS))


def built_in_like(name: str) -> str | None:
    """Return the built-in metric that `name` is, or may be a typo of.

    A built-in name with a suffix, such as `step_time_cold`, is taken as a different metric.
    """
    alike = difflib.get_close_matches(plain_name(name), METRICS, 1, cutoff=0.85)
    return alike[0] if alike and not name.startswith(f"{alike[0]}_") else None


def _variant_name(value: Any) -> str | None:
    if value is None:
        return None
    if not (isinstance(value, str) and value.strip().isidentifier()):
        raise ValueError("expected the name of one swept setting or parameter, such as sharding")
    return None if plain_name(value) == "none" else value.strip()


def _percentage(value: Any) -> float:
    # A bare 5 or 0.05 could mean either, and a wrong guess would switch the gate off.
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", value) if isinstance(value, str) else None
    if not match or not math.isfinite(float(match[1])):
        raise ValueError('write a percentage, such as "5%"')
    return float(match[1]) / 100


def _tolerance(value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        return {metric_name(name): _percentage(share) for name, share in value.items()}
    return {name: _percentage(value) for name, metric in METRICS.items() if metric.timed}


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _words(value: Any) -> list[str]:
    words = shlex.split(value) if isinstance(value, str) else as_list(value)
    if any(isinstance(word, bool | dict | list | None) for word in words):
        raise ValueError("write each argument as text, in quotes if need be")
    redaction.learn_arguments(words := list(map(str, words)))
    return words


def command_words(line: str) -> list[str]:
    """Split a text for bash into words, without the lines that are comments."""
    return shlex.split(re.sub(r"(?m)^\s*#.*", "", line))


def _command_line(value: Any) -> str:
    words = _words(command_words(value) if isinstance(value, str) else value)
    if not words:
        raise ValueError("write the command as you would type it")
    return value.strip() if isinstance(value, str) else shlex.join(words)


def _variables(value: Any) -> dict[str, str | None]:
    if not isinstance(value, Mapping):
        raise ValueError("write each variable with its value, as in {WANDB_MODE: disabled}")
    for name, text in value.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", str(name)):
            raise ValueError("write NAME: value, with a space after the colon")
        if isinstance(text, bool | dict | list | tuple) or "\0" in str(text):
            raise ValueError(f"write the value of {name} as text, or null to unset it")
    variables = {
        name: None if text in (None, "null") else str(text) for name, text in value.items()
    }
    redaction.learn_arguments(as_assignments(variables))
    return variables


def as_assignments(variables: Mapping[str, str | None]) -> list[str]:
    """Format variables as arguments of the `env` command."""
    ordered = sorted(variables.items())
    return [f"--unset={name}" if text is None else f"{name}={text}" for name, text in ordered]


def _paths(value: Any) -> list[str]:
    if not all(isinstance(path, str | os.PathLike) for path in as_list(value)):
        raise ValueError("expected paths, as in [cache/, train.log]")
    paths = [os.fspath(path).strip() for path in as_list(value)]
    if any(not path or re.search(r"[*?$\\\x00]", path) for path in paths):
        raise ValueError(
            "name each file or folder in full, with no wildcard, variable or backslash"
        )
    return paths


def _budget(value: Any) -> Any:
    if isinstance(value, Mapping) or re.fullmatch(r"[\d.\s]+[a-zµ/]+\s*", str(value), re.I):
        raise ValueError(
            "the budget is how many seconds recbench may spend measuring, as a bare number. "
            'For a limit on the step, write limits={"step_time": "50ms"}'
        )
    return value


def _schema(kind: str) -> WithJsonSchema:
    """Return a number's JSON schema that also allows a string, because YAML reads `1e6` as one."""
    return WithJsonSchema(
        {"type": [kind, "string"], "minimum": 0, "pattern": "^[0-9][0-9_.eE+-]*$"}
    )


_NUMBER = BeforeValidator(_number)
METRIC_SCHEMA = {"anyOf": [{"enum": list(METRICS)}, {"type": "string"}]}
_PERCENT = {"type": "string", "pattern": "%$"}

Count = Annotated[int, Field(gt=0, le=LARGEST), _NUMBER, _schema("integer")]
Period = Annotated[int, Field(gt=0, le=MAX_CYCLE), _NUMBER, _schema("integer")]
Whole = Annotated[int, Field(ge=0, le=LARGEST), _NUMBER, _schema("integer")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER, _schema("number")]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER, _schema("number")]
Share = Annotated[float, Field(gt=0, le=1), _NUMBER, _schema("number")]
Sizes = Annotated[tuple[Count, ...], Field(min_length=1, max_length=1000), BeforeValidator(as_list)]
Tolerance = Annotated[
    dict[str, float],
    BeforeValidator(_tolerance),
    WithJsonSchema(
        {
            "anyOf": [
                _PERCENT,
                {
                    "type": "object",
                    "propertyNames": METRIC_SCHEMA,
                    "additionalProperties": _PERCENT,
                },
            ]
        }
    ),
]
Gate = Annotated[
    tuple[str, ...] | None,
    BeforeValidator(lambda value: tuple(map(metric_name, as_list(value)))),
    WithJsonSchema({"anyOf": [METRIC_SCHEMA, {"type": "array", "items": METRIC_SCHEMA}]}),
]
Budget = Annotated[Positive, BeforeValidator(_budget)]
Versus = Annotated[str | None, BeforeValidator(_variant_name)]
Paths = Annotated[
    tuple[str, ...],
    BeforeValidator(_paths),
    Field(max_length=1000),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": "string"}}),
]
"""File and folder paths, kept as text since a trailing slash marks a folder."""
CommandLine = Annotated[
    str,
    BeforeValidator(_command_line),
    PlainSerializer(command_words, when_used="json"),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": ["string", "number"]}}),
]
"""A line for bash. Like `args` and `env`, it is stored as words, which are then masked."""
Variables = Annotated[
    dict[str, str | None],
    BeforeValidator(_variables),
    PlainSerializer(as_assignments, when_used="json"),
    WithJsonSchema(
        {"type": "object", "additionalProperties": {"type": ["string", "number", "null"]}}
    ),
]
Arguments = Annotated[
    tuple[str, ...],
    Field(max_length=10_000),
    BeforeValidator(_words),
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number"]}}),
]


def _suffixes(name: str) -> tuple[Mapping[str, float], str]:
    """Return the unit suffixes that the metric's limit may have, with factors, and an example."""
    unit = METRICS[name].unit if name in METRICS else "s" if name.startswith(PHASE) else None
    if unit == "s":
        # A bare 50 could be seconds or milliseconds, and a wrong guess would never fail.
        return _TIMES, "50ms"
    if unit == "B":
        return _SIZES, "70GiB"
    if unit is None:
        return _TENS, "0.9"
    endings = ["", unit, f" {unit}", *(["/s"] if unit.endswith("/s") else [])]
    return {(p + end).strip(): size for p, size in _TENS.items() for end in endings}, "10k"


def _limit(name: str, value: Any) -> float:
    if name == "plan":
        raise ValueError("a plan has no size to limit")
    suffixes, example = _suffixes(name)
    if (limit := _amount(str(value), suffixes)) is None:
        raise ValueError(f'write the limit of {name} like "{example}"')
    return limit


def _limits(value: Any) -> dict[str, float]:
    if not isinstance(value, Mapping):
        raise ValueError('name the metric of each limit, as in {"step_time": "50ms"}')
    return {name: _limit(metric_name(name), limit) for name, limit in value.items()}


Limits = Annotated[
    dict[str, float],
    BeforeValidator(_limits),
    WithJsonSchema(
        {
            "type": "object",
            "propertyNames": METRIC_SCHEMA,
            "additionalProperties": {"type": ["string", "number"]},
        }
    ),
]
