"""What pytest tells the keeper, which is the process that holds a Monarch job for it.

The order is one line on the keeper's standard input, so the secret is in no command or file. When
that input ends, for whatever reason, so has the run.
"""

from pydantic import BaseModel, Field

KEEPER_MODULE = "pytest_recbench.launcher.monarch_keeper"
MESH = "hosts"
"""The name that a job must give to its hosts."""
RELEASE = "release"
"""A second line, which ends even a job that was to be kept."""


class Order(BaseModel):
    job: str | None
    """As Monarch stores it, in hexadecimal. None stands for processes on this machine."""
    path: list[str]
    """Where the job's class can be imported from."""
    keep: bool
    controller: str
    secret: str = Field(repr=False)
    folder: str
    """pytest's working folder. Hosts that have it start there."""
    environments: list[dict[str, str]]
    """Further variables, for each host."""
