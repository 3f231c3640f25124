"""Recognising credentials, and keeping them out of what is shown, stored or sent.

A process learns credentials from its environment variables and from scripts' arguments. `redact`
then masks them wherever they occur, along with any text that looks like a credential.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

MASK = "***"
ARGUMENT_SETTINGS = ("command", "args", "env")
"""The settings that are stored as lists of words, any of which could be a credential."""
_SHORTEST = 6
"""The shortest credential that is masked. A shorter one would match unrelated text."""
_FRAGMENT = 12
"""Any substring of this length of a credential is masked too, as pytest truncates long values."""
_SURE_NAME = (
    r"(?:(?:api|access|secret|private|wandb)[_-]?key|(?:api|access|auth|hf|hub)[_-]?token"
    r"|secret|password|passwd|passphrase|credentials?|authorization)"
)
_WEAK_NAME = r"(?:token|(?-i:Key)|(?<![a-z])(?:key|pass|pwd?|pin|auth|dsn|pat|webhook))"
"""These also name ordinary things, as in `--label-key clicked` and `--eos-token </s>`."""
_ENDING = r"(?:[_.-]?(?:id|url|base|\d+))?$"
_ORDINARY_VALUE = re.compile(r"[a-z_.]{1,20}|[<\[].*|.{,5}|#[0-9a-f]{8}")
_FORMS = re.compile(
    r"://[^\s/:@]{0,256}:([^\s/]{1,512})@"  # a URL's password
    r"|://([\w-]{20,512})@"  # or the token in its place
    r"|\b(?:Bearer|Basic) ([\w.~+/=-]{16,})"
    r"|\b((?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|eyJ)(?=[\w.-]{0,64}\d)[\w.-]{16,})"
)
_NAME = rf"(?:{_SURE_NAME}|{_WEAK_NAME})"
_NAMED_VALUES = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        # An option and its value, on a command line or in a list.
        rf"(?<![\w-])(--[\w.-]{{0,64}}?{_NAME})(?:=|,? +['\"]?|['\"], *['\"])"
        r"(?![-*])([^\s'\",\]]+)",
        # A keyword with a quoted value.
        rf"({_NAME})['\"]?\s?[=:]\s?['\"]([^\s'\"]{{{_SHORTEST},}})['\"]",
        # A field of a query or a connection string, and a line of a dump of variables or settings.
        rf"([?&;][\w-]{{0,64}}?{_NAME}|\bpassword)=([^\s'\"&;,()[]{{{_SHORTEST},}})(?![\w(.[])",
        rf"^ *([\w-]{{0,64}}?{_SURE_NAME})(?:=|: )([^\s'\",()[]{{{_SHORTEST},}})$",
    )
]
_PLAIN_WORD = re.compile(
    r"--?[A-Za-z][\w.-]{0,63}|[-+]?[\d._]{1,12}(e[-+]?\d+)?|#[0-9a-f]{8}|\*{3}"
)
_fragments: dict[int, set[str]] = {}
"""The substrings to mask of the credentials learnt so far, by length."""
_newly_learnt: list[str] = []


def is_credential(name: str, value: str) -> bool:
    """Tell whether a named value is a credential, as for `DB_PASSWORD` or `--wandb-key`."""
    if re.search(_SURE_NAME + _ENDING, name, re.IGNORECASE):
        return bool(value)
    is_named_so = re.search(_WEAK_NAME + _ENDING, name, re.IGNORECASE)
    return bool(is_named_so) and not _ORDINARY_VALUE.fullmatch(value)


def learn(credentials: Iterable[str]) -> None:
    """Remember credentials for `redact` to mask. Short values and existing paths are ignored."""
    for word in credentials:
        if len(word) >= _SHORTEST and not os.path.exists(word):  # noqa: PTH110
            size = min(len(word), _FRAGMENT)
            found = {word[start : start + size] for start in range(len(word) - size + 1)}
            if not found <= _fragments.setdefault(size, set()):
                _fragments[size] |= found
                _newly_learnt.append(word)


def take_new() -> list[str]:
    """Return the credentials that were learnt since the last call."""
    new, _newly_learnt[:] = list(_newly_learnt), []
    return new


def learn_variables() -> None:
    """Learn the credentials in this process's environment variables."""
    for name, value in os.environ.items():
        learn([value] if is_credential(name, value) else _found_in(value))


def learn_arguments(words: Sequence[str]) -> list[str]:
    """Learn the credentials among a script's arguments, and return them."""
    pairs = zip(["", *words], words, strict=False)
    learn(found := [one for before, word in pairs for one in _in_argument(before, word)])
    return found


def redact(text: str) -> str:
    """Mask the learnt credentials in the text, and anything that looks like a credential."""
    spans = _spans(text)
    for size, known in _fragments.items():
        spans += [(at, at + size) for at in range(len(text)) if text[at : at + size] in known]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def masked_arguments(words: Sequence[str]) -> list[str]:
    """Mask the credentials among a script's arguments, by name and form, not by what was learnt."""
    masked = []
    for before, word in zip(["", *words], words, strict=False):
        for credential in _in_argument(before, word):
            word = word.replace(credential, MASK)
        masked.append(word)
    return masked


def digested_arguments(words: Sequence[str]) -> list[str]:
    """Return a script's arguments in the form that is stored in a benchmark's identity.

    Option names and numbers stay. A credential is masked, so that rotating it keeps the identity.
    Any other value could be an unrecognised credential, so it is hashed. The function is
    idempotent.
    """

    def digested(word: str) -> str:
        name, value = _split(word)
        if not value or _PLAIN_WORD.fullmatch(value):
            return word
        return f"{name}#{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:8]}"

    return list(map(digested, masked_arguments(words)))


def masked_data(data: Any, name: str = "") -> Any:
    """Mask the credentials in JSON data, by name and form, not by what was learnt."""
    if isinstance(data, dict):
        return {key: masked_data(value, key) for key, value in data.items()}
    if isinstance(data, list):
        items = [masked_data(value, name) for value in data]
        return masked_arguments(items) if all(isinstance(one, str) for one in items) else items
    if not isinstance(data, str):
        return data
    return MASK if is_credential(name, data) else masked_arguments([data])[0]


def _in_argument(before: str, word: str) -> list[str]:
    """Return the credentials in the argument `word`, which follows the argument `before`."""
    name, value = _split(word)
    follows_option = before.startswith("-") and "=" not in before and not word.startswith("--")
    if follows_option and is_credential(before, word):
        return [word]
    return [value] if is_credential(name[:-1], value) else _found_in(word)


def _split(word: str) -> tuple[str, str]:
    """Split `--name=value`, or Hydra's `+name=value`, after the `=`."""
    match = re.fullmatch(r"([-+~]{0,2}[A-Za-z][\w./-]*=)([^=].*)", word, re.DOTALL)
    return (match[1], match[2]) if match else ("", word)


def _found_in(text: str) -> list[str]:
    return [text[start:end] for start, end in _spans(text)]


def _spans(text: str) -> list[tuple[int, int]]:
    """Return the (start, end) of each part of the text that looks like a credential."""
    named = (match for pattern in _NAMED_VALUES for match in pattern.finditer(text))
    return [
        *(match.span(match.lastindex or 0) for match in _FORMS.finditer(text)),
        *(match.span(2) for match in named if is_credential(match[1], match[2])),
    ]
