"""Fixtures of the beliefs about CUDA."""

import pytest
import torch


@pytest.fixture
def idle():
    """The kernel has been loaded, and nothing is queued."""
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
