"""The environment variables and listening ports of launchers and ranks."""

import socket
from collections.abc import Mapping

from pytest_recbench.records.platform import DEVICE_TYPES, DeviceKind

SECRET_VARIABLE = "RECBENCH_SECRET"
SUPERVISOR_VARIABLE = "RECBENCH_SUPERVISOR"
"""Holds the pid of the process that started a worker. The worker exits when that does."""
OUR_THREADS_VARIABLE = "RECBENCH_DEFAULTED"
"""Holds the name of the thread-limit variable, if recbench set that and the user did not."""
# These describe the process that started the ranks, which must not use torchrun's store.
_NOT_INHERITED = ("PYTEST_XDIST", "TORCHELASTIC_", SECRET_VARIABLE, SUPERVISOR_VARIABLE)


def launcher_environment(inherited: Mapping[str, str], device: DeviceKind) -> dict[str, str]:
    """Return a launcher's environment, with what must be set before Python and torch start."""
    threads = {"OMP_NUM_THREADS": "1", OUR_THREADS_VARIABLE: "OMP_NUM_THREADS"}  # as torchrun does
    environment = {
        **({} if "OMP_NUM_THREADS" in inherited else threads),
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: value for name, value in inherited.items() if not name.startswith(_NOT_INHERITED)},
    }
    # torch's flight recorder keeps the last 2,000 collectives, and looks like a leak while it
    # fills. A small buffer fills at once, and costs the same per collective.
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in environment:
        environment.setdefault("TORCH_FR_BUFFER_SIZE", "4")
    # Sets must iterate alike on every rank, and in every launch of a benchmark.
    if not environment.get("PYTHONHASHSEED", "").isdigit():
        environment["PYTHONHASHSEED"] = "0"
    return {**environment, **DEVICE_TYPES[device].environment}


def rank_environment(
    rank: int, world_size: int, hosts: int, master: tuple[str, int], run_id: str
) -> dict[str, str]:
    """Return the variables that torchrun would set for this rank."""
    per_host = world_size // hosts
    values = {
        **dict.fromkeys(["RANK", "ROLE_RANK"], rank),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], world_size),
        "LOCAL_RANK": rank % per_host,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": rank // per_host,
        "GROUP_WORLD_SIZE": hosts,
        "ROLE_NAME": "default",
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    return {name: str(value) for name, value in values.items()}


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def free_port(address: str) -> int:
    with listen(address) as probe:
        return int(probe.getsockname()[1])
