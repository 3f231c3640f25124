"""What passes between the controller and a host's worker, besides a launcher's messages.

What pytest tells the keeper, which is the process that holds a Monarch job for it.

The order is one line on the keeper's standard input, so the secret is in no command or file. When
that input ends, for whatever reason, so has the run.
"""

from pydantic import BaseModel, Field

from pytest_recbench.protocol.launching import Runtime, Spawn
from pytest_recbench.protocol.messages import Message

JOB_SUPERVISOR_MODULE = "pytest_recbench.launcher.monarch_supervisor"
MESH = "hosts"
"""The name that a job must give to its hosts."""
RELEASE = "release"
"""A second line, which ends even a job that was to be kept."""


class Challenge(Message):
    nonce: str = Field(repr=False)


class Proof(Message):
    nonce: str = Field(repr=False)
    digest: str = Field(repr=False)


class Refused(Message):
    reason: str
    retry: bool = False


class Software(BaseModel):
    versions: dict[str, str]
    plugin: str
    """A digest of this plugin's source."""


class Join(Message):
    name: str
    address: str
    order: int
    """torchrun's number for the host."""
    slots: int | None
    """torchrun's --nproc-per-node."""
    gpus: int
    software: Software


class Admitted(Message):
    started_in: str
    """pytest's working folder, for which the worker's own stands."""
    project: list[str]
    """The folders whose paths are translated accordingly."""


class Prepare(Message):
    """Needs no answer."""

    runtime: Runtime


class Start(Message):
    runtime: Runtime
    spawn: Spawn
    address: str
    """The host's own, as the other hosts reach it."""
    ticket: str = Field(repr=False)


class Attach(Message):
    """This new connection is the channel of the rank that was started with the ticket."""

    ticket: str = Field(repr=False)


class Done(Message):
    pass


class Failed(Message):
    text: str


class Goodbye(Message):
    pass


class JobRequest(BaseModel):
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
