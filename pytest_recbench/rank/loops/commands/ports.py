"""Giving each launch of a command its own ports.

Most commands meet on a fixed one, such as torchrun's 29500. The two sides of a pair are alive
together, and a real job may be too, so one's ranks could otherwise join another's store.
"""

import contextlib
from typing import Any

from pytest_recbench._compat.distributed import TCPStore
from pytest_recbench.protocol.environment import free_port
from pytest_recbench.rank.loops.commands.folder import Folder


def move_stores(folder: Folder) -> None:
    """Put every later `TCPStore` of this machine on a free port, the same in each process."""
    plain = TCPStore.__init__

    def agreed(port: int, proposal: int) -> int:
        with contextlib.suppress(FileExistsError):
            folder.port(port).symlink_to(str(proposal))
        return int(folder.port(port).readlink().name)

    def init(store: TCPStore, host_name: str, port: int, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if port and kwargs.get("master_listen_fd") is None:
            with contextlib.suppress(OSError):  # It is another machine's.
                port = agreed(port, free_port(host_name))
        plain(store, host_name, port, *args, **kwargs)
        agreed(store.port, store.port)  # The program may pass this number on.

    TCPStore.__init__ = init  # type: ignore[assignment]
