"""The slowdowns that the study plants in a step.

The unchanged side has the same plant with an amount of zero. Added work lies within one C call,
so the counters are the same on both sides, and only timing can catch it.
"""

import time

import torch


class Plant:
    def __init__(self, kind, amount):
        self.kind = kind
        self.amount = amount
        """A share of the step for a sleep, and otherwise how many integers are added up."""

    def into(self, step):
        if self.kind == "spread":
            torch.nn.modules.module.register_module_forward_hook(self._after_module)

        def slower():
            start = time.perf_counter()
            step()
            if self.kind == "work":
                self._work()
            elif self.kind == "sleep" and self.amount:
                time.sleep(self.amount * (time.perf_counter() - start))

        return slower

    def _after_module(self, module, inputs, output):
        self._work()
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(self._work)

    def _work(self, gradient=None):
        sum(range(self.amount))
