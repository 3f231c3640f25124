"""Whether torch, FBGEMM and TorchRec fit each other and the machine, and how to mend them.

`driver` and `packages` find out what there is, and `probe` whether it runs. `fitting` decides from
those what should be installed, and `installers` how. Nothing here imports torch.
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
