"""The slowdowns that the study plants in a step.

The unchanged side has the same plant with a share of zero. Added work lies within one C call,
so the counters are the same on both sides, and only timing can catch it.
"""

import collections
import statistics
import time


class Plant:
    """After each step, waits or works for a share of the time that recent steps took."""

    def __init__(self, kind, share):
        self.kind = kind
        self.share = share
        self._additions_per_second = 5e7
        self._recent = collections.deque(maxlen=9)

    def into(self, step):
        def slower():
            start = time.perf_counter()
            step()
            self._recent.append(time.perf_counter() - start)
            seconds = self.share * statistics.median_low(self._recent)
            if self.kind == "work":
                self._work(seconds)
            elif self.kind == "sleep" and seconds:
                time.sleep(seconds)

        return slower

    def _work(self, seconds):
        additions, start = int(seconds * self._additions_per_second), time.thread_time()
        sum(range(additions))
        took = time.thread_time() - start
        self._additions_per_second = additions / took if additions else self._additions_per_second
