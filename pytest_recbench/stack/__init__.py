"""Check that torch, FBGEMM and TorchRec fit each other and the machine, and fix them if not.

`driver` and `packages` find out what is installed and whether it runs. `fitting` decides from that
what should be installed, and `repairs` how. Nothing here imports torch.
"""

from pytest_recbench.stack.driver import visible_gpus
from pytest_recbench.stack.packages import LIBRARIES, installed, versions
from pytest_recbench.stack.repairs import explain_import_failure, explain_problems

__all__ = [
    "LIBRARIES",
    "explain_import_failure",
    "explain_problems",
    "installed",
    "versions",
    "visible_gpus",
]
