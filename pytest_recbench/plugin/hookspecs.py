"""The hooks that this plugin adds to pytest."""

from typing import Any

import pytest


@pytest.hookspec(firstresult=True)
def pytest_recbench_make_hosts(config: pytest.Config, options: Any) -> Any:
    """Return the `HostPool` that this run's ranks start on, or None to leave that to others.

    It is called once, in the user's pytest, with the run's `RunOptions`. The built-in answers are
    this machine, or under `--recbench-hosts` the workers that torchrun or Monarch starts.
    """


@pytest.hookspec(firstresult=True)
def pytest_recbench_monarch_job(config: pytest.Config, hosts: int) -> Any:
    """Return the Monarch job for `--recbench-launcher monarch`, or None for local processes.

    The job must not have been started, and must have a mesh named "hosts" with `hosts` members.
    """
