"""Errors whose message is written for the user: the cause, then the fix."""

import difflib
from collections.abc import Iterable, Iterator


class RecbenchError(Exception):
    """An error that is shown to the user as a message, without recbench's traceback."""


class UnsupportedError(RecbenchError):
    """This device cannot run what the test asks for: a skip, or an error under strict."""


class LoopEndedError(RecbenchError):
    """The user's training loop ended before measuring did, after supplying `steps` steps."""

    def __init__(self, text: str, steps: int) -> None:
        super().__init__(text)
        self.steps = steps


def with_contexts(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, then the one that was being handled when it was raised, and so on."""
    while error is not None:
        yield error
        error = error.__context__


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Return the message for an unknown name, with the closest known one or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {name!r}: {hint}"
