"""Which of the user's lines take the time and the memory before the first step."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from pytest_recbench.rank import host
from pytest_recbench.rank.instruments.places import Place, Places
from pytest_recbench.records.counts import Site

_INTERVAL = 0.02
_SHORTEST = 0.1
_SMALLEST = 4 * 2**20
"""Lines that take fewer seconds or bytes than these cannot explain a regression."""


class LineSampler(threading.Thread):
    """Looks at the thread that made it, from `start` to `stop`. It never runs beside a step.

    Each look charges the time and the growth of the resident set since the previous look to the
    innermost of the user's lines.
    """

    def __init__(self, places: Places) -> None:
        super().__init__(name="recbench line sampler", daemon=True)
        self._places = places
        self._stopping = threading.Event()
        self.is_needless: Callable[[], bool] = lambda: False
        """Ends it in a process that will never call `stop`."""
        self._seconds: dict[Place, float] = defaultdict(float)
        self._bytes: dict[Place, float] = defaultdict(float)

    def run(self) -> None:
        then, held = time.monotonic(), host.resident_memory()
        while not (self._stopping.wait(_INTERVAL) or self.is_needless()):
            place, _ = self._places.here()
            now, holds = time.monotonic(), host.resident_memory()
            # A frame that is between two lines has no line number.
            if place and place[1]:
                self._seconds[place] += now - then
                self._bytes[place] += holds - held
            then, held = now, holds

    def stop(self) -> None:
        self._stopping.set()
        if self.is_alive():
            self.join(timeout=5)

    def time_sites(self) -> list[Site]:
        return self._sites(self._seconds, _SHORTEST)

    def memory_sites(self, files: Collection[str] | None = None) -> list[Site]:
        """In those files, or in all."""
        grown = {at: size for at, size in self._bytes.items() if files is None or at[0] in files}
        return self._sites(grown, _SMALLEST)

    def _sites(self, amounts: Mapping[Place, float], least: float) -> list[Site]:
        return [
            Site(line=self._places.line(place), parts={"": float(f"{amount:.2g}")})
            for place, amount in amounts.items()
            if amount >= least
        ]
