"""Keeping the counters' dispatch mode at work when a step ends within a block that resets it.

A compiled function and `torch.inference_mode` save the thread's dispatch keys, and put them back
when they end. If the mode was entered or left in between, that would undo it.
"""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

from pytest_recbench._compat import dispatch, dynamo


@contextlib.contextmanager
def keeping_modes_in_effect() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        for guard in dispatch.KEY_GUARDS:
            patches.enter_context(mock.patch.object(guard, "__exit__", _mending(guard.__exit__)))
        yield


def _mending(plain: Callable[..., object]) -> Callable[..., None]:
    def leave(*args: object) -> None:
        plain(*args)
        for key in dispatch.MODE_KEYS:
            dispatch.set_key_included(key, dispatch.active_modes() > 0)

    dynamo.never_compile(leave.__code__)
    return leave
