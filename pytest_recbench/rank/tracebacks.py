"""A failure's text, without the values of arguments, locals and environment variables."""

import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_recbench import redaction

_SHORTEST = 8
_LIKE_A_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S+")


class Scrubber:
    """Cleans the texts of one report, given the error behind it.

    Whoever raises an error can put any value into its message. There a variable's value is
    replaced by its name, as is a local's that could be a credential.
    """

    def __init__(self, error: BaseException | None) -> None:
        redaction.learn_variables()
        values = {value: f"${name}" for name, value in os.environ.items() if not _is_path(value)}
        for name, value in _text_locals(error):
            # A local `key` is most often a dict's.
            if name != "key" and redaction.is_credential(name, value) and " " not in value:
                redaction.learn([value])
            elif _LIKE_A_TOKEN.fullmatch(value) and not _is_path(value):
                values.setdefault(value, f"<{name}>")
        self._names = {value: name for value, name in values.items() if len(value) >= _SHORTEST}

    def message(self, text: str) -> str:
        for value in sorted(self._names, key=len, reverse=True):
            if value in text:
                text = re.sub(rf"(?<![\w/-]){re.escape(value)}(?![\w/-])", self._name_of, text)
        return redaction.redact(text)

    def _name_of(self, match: re.Match[str]) -> str:
        return self._names[match[0]]

    def traceback(self, text: str) -> str:
        """pytest puts an E before the lines of a message. The others are code and paths."""
        return redaction.redact(re.sub(r"(?m)^E .*", lambda line: self.message(line[0]), text))


def take_out_values(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Remove the arguments and locals from a report's traceback. Returns those of --showlocals."""
    shown = []
    for entry in _entries(report.longrepr):
        if getattr(entry, "reprlocals", None):
            shown += [
                f"{entry.reprfileloc.path}:{entry.reprfileloc.lineno}" if entry.reprfileloc else ""
            ]
            shown += [f"    {line}" for line in entry.reprlocals.lines]
        entry.reprfuncargs = entry.reprlocals = None
    return "\n".join(shown)


def _entries(longrepr: object) -> Iterator[Any]:
    for shown, *_ in getattr(longrepr, "chain", ()):
        # runpy's frames have no source to show.
        shown.reprentries = [one for one in shown.reprentries if "<frozen runpy>" not in str(one)]
        yield from shown.reprentries


def _text_locals(error: BaseException | None) -> Iterator[tuple[str, str]]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for name, value in list(frame.f_locals.items()):
                if type(value) is str and not name.startswith(("@", "__")):
                    yield name, value
        error = error.__cause__ or error.__context__


def _is_path(value: str) -> bool:
    return os.path.exists(value) or ("/" in value and os.path.isdir(Path(value).parent))  # noqa: PTH110, PTH112
