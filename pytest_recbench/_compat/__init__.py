"""Wrappers for every private name of Python, pytest, torch and TorchRec that this package uses.

Upstream may change these in any release. Each has a test in `tests/compat/`, so run those first
after an upgrade. `make lint` refuses a private upstream name anywhere else.

`interpreter`, `names`, `pytest_internals` and `torchrec_internals` do not import torch.
"""
