"""Errors whose message is written for the user: the cause, then the fix."""

import difflib
from collections.abc import Iterable, Iterator


class RecbenchError(Exception):
    """Shown without a traceback of ours."""


class UnsupportedError(RecbenchError):
    """This device cannot run what the test asks for: a skip, or an error under strict."""


class LoopEndedError(RecbenchError):
    """The user's loop has run to its end, having given the controller so many steps."""

    def __init__(self, text: str, steps: int) -> None:
        super().__init__(text)
        self.steps = steps


def with_contexts(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, then the one that was being handled when it was raised, and so on."""
    while error is not None:
        yield error
        error = error.__context__


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}: {hint}"
