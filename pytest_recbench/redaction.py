"""Recognising credentials, and keeping them out of what is shown, stored or sent.

A process learns them from its variables and from scripts' arguments. `redact` then masks them
wherever they occur, and also whatever has a credential's form.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

MASK = "***"
_SHORTEST = 6
"""A shorter value would be found in text that has nothing to do with it."""
_FRAGMENT = 12
"""This much of a credential is masked too, as pytest cuts long values short."""
_SURE_NAME = (
    r"(?:(?:api|access|secret|private|wandb)[_-]?key|token"
    r"|secret|password|passwd|passphrase|credentials?|authorization)"
)
_NAME = rf"(?:{_SURE_NAME}|(?<![a-z])(?:key|pass|pwd|auth|dsn|pat|webhook)|(?-i:Key))"
_IS_NAME = re.compile(rf"{_NAME}(?:[_.-]?(?:id|url|base|\d+))?$", re.IGNORECASE)
_FORMS = re.compile(
    r"://[^\s/:@]{0,256}:([^\s/]{1,512})@"  # a URL's password
    r"|://([\w-]{20,512})@"  # or the token in its place
    r"|\b(?:Bearer|Basic) ([\w.~+/=-]{16,})"
    r"|\b((?:sk-|hf_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA|eyJ)(?=[\w.-]{0,64}\d)[\w.-]{16,})"
)
_ASSIGNMENTS = re.compile(
    # An option and its value, on a command line or in a list.
    rf"(?i)(?<![\w-])--[\w.-]{{0,64}}?{_NAME}(?:=|,? +['\"]?|['\"], *['\"])"
    r"([^\s'\",\]<*-][^\s'\",\]]*)"
    # A keyword with a quoted value, and a field of a query or a connection string.
    rf"|{_SURE_NAME}['\"]?\s?[=:]\s?['\"]([^\s'\"]{{{_SHORTEST},}})['\"]"
    rf"|(?:[?&;][\w-]{{0,64}}?{_NAME}|\bpassword)=([^\s'\"&;,()[]{{{_SHORTEST},}})(?![\w(.[])"
)
_PLAIN_WORD = re.compile(
    r"--?[A-Za-z][\w.-]{0,63}|[-+]?[\d._]{1,12}(e[-+]?\d+)?|#[0-9a-f]{8}|\*{3}"
)
_fragments: dict[int, set[str]] = {}
"""Of the credentials learnt so far, by length."""


def is_credentials_name(name: str) -> bool:
    """Whether a variable, an option or a key is named as `DB_PASSWORD` or `--wandb-key` are."""
    return bool(_IS_NAME.search(name))


def learn(credentials: Iterable[str]) -> None:
    for word in credentials:
        if len(word) >= _SHORTEST and not os.path.exists(word):  # noqa: PTH110
            size = min(len(word), _FRAGMENT)
            found = (word[start : start + size] for start in range(len(word) - size + 1))
            _fragments.setdefault(size, set()).update(found)


def learn_variables() -> None:
    for name, value in os.environ.items():
        learn([value] if is_credentials_name(name) else _found_in(value))


def learn_arguments(words: Sequence[str]) -> list[str]:
    """Learn the credentials among a script's arguments, and return them."""
    pairs = zip(["", *words], words, strict=False)
    learn(found := [one for before, word in pairs for one in _in_argument(before, word)])
    return found


def redact(text: str) -> str:
    spans = [span for pattern in (_FORMS, _ASSIGNMENTS) for span in _spans(pattern, text)]
    for size, known in _fragments.items():
        spans += [(at, at + size) for at in range(len(text)) if text[at : at + size] in known]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def masked_arguments(words: Sequence[str]) -> list[str]:
    """Mask the credentials among a script's arguments. What has been learnt plays no part."""
    masked = []
    for before, word in zip(["", *words], words, strict=False):
        for credential in _in_argument(before, word):
            word = word.replace(credential, MASK)
        masked.append(word)
    return masked


def digested_arguments(words: Sequence[str]) -> list[str]:
    """Return a script's arguments as an identity holds them. A second call changes nothing.

    Options' names and numbers stay. A credential is masked, so that a new one is the same
    benchmark. Any other value could still be one, and becomes a digest.
    """

    def digested(word: str) -> str:
        name, value = _split(word)
        if not value or _PLAIN_WORD.fullmatch(value):
            return word
        return f"{name}#{hashlib.sha256(value.encode(errors='replace')).hexdigest()[:8]}"

    return list(map(digested, masked_arguments(words)))


def masked_data(data: Any, name: str = "") -> Any:
    """Mask the credentials in JSON data. What has been learnt plays no part."""
    if isinstance(data, dict):
        return {key: masked_data(value, key) for key, value in data.items()}
    if isinstance(data, list):
        if data and all(isinstance(word, str) for word in data) and not is_credentials_name(name):
            return masked_arguments(data)
        return [masked_data(value, name) for value in data]
    if not isinstance(data, str):
        return data
    return MASK if is_credentials_name(name) else masked_arguments([data])[0]


def _in_argument(before: str, word: str) -> list[str]:
    name, value = _split(word)
    follows_option = before.startswith("-") and "=" not in before and not word.startswith("--")
    if follows_option and is_credentials_name(before):
        is_count = word.isdigit() and len(word) < _SHORTEST  # as in `--num-pass 3`
        return [word] if word and not is_count else []
    return [value] if value and is_credentials_name(name[:-1]) else _found_in(word)


def _split(word: str) -> tuple[str, str]:
    """Split `--name=value`, or Hydra's `+name=value`, after the sign."""
    match = re.fullmatch(r"([-+~]{0,2}[A-Za-z][\w./-]*=)([^=].*)", word, re.DOTALL)
    return (match[1], match[2]) if match else ("", word)


def _found_in(text: str) -> list[str]:
    spans = (span for pattern in (_FORMS, _ASSIGNMENTS) for span in _spans(pattern, text))
    return [text[start:end] for start, end in spans]


def _spans(pattern: re.Pattern[str], text: str) -> list[tuple[int, int]]:
    return [match.span(match.lastindex or 0) for match in pattern.finditer(text)]
