"""The messages between the controller and a remote host's agent, and the Monarch job request.

An agent also takes `Poll`, `Pause` and `Kill`, which are in `launching.py`.
"""

from pydantic import BaseModel, Field

from pytest_recbench.protocol.launching import Runtime, Spawn
from pytest_recbench.protocol.messages import Message

JOB_SUPERVISOR_MODULE = "pytest_recbench.launcher.monarch_supervisor"
MESH = "hosts"
"""The name that a job must give to its hosts."""
RELEASE = "release"
"""A line that may follow the `JobRequest`, to end even a job that was to be kept."""


class Challenge(Message):
    """The controller's first message in the handshake."""

    nonce: str = Field(repr=False)


class Proof(Message):
    """An HMAC of both nonces, which proves that the sender knows the secret."""

    nonce: str = Field(repr=False)
    digest: str = Field(repr=False)


class Refused(Message):
    """The controller rejects a worker. With `retry`, the worker may try again."""

    reason: str
    retry: bool = False


class Software(BaseModel):
    versions: dict[str, str]
    plugin: str
    """A digest of this plugin's source."""


class Join(Message):
    """An agent offers its host to the run. The reply is `Admitted` or `Refused`."""

    name: str
    address: str
    order: int
    """torchrun's number for the host."""
    slots: int | None
    """torchrun's --nproc-per-node."""
    gpus: int
    software: Software


class Admitted(Message):
    """The controller accepts a host, and says how to translate its paths."""

    started_in: str
    """pytest's working folder, which corresponds to the worker's own."""
    project: list[str]
    """The folders whose paths are translated accordingly."""


class Prepare(Message):
    """Start a launcher for this runtime, and preload its modules. Needs no answer."""

    runtime: Runtime


class Start(Message):
    """Start one rank, on a new connection to the controller that begins with `Attach`."""

    runtime: Runtime
    spawn: Spawn
    address: str
    """The address at which the other hosts reach this one."""
    ticket: str = Field(repr=False)


class Attach(Message):
    """This new connection is the channel of the rank that was started with the ticket."""

    ticket: str = Field(repr=False)


class Done(Message):
    """The agent has carried out a request."""


class Failed(Message):
    """The agent could not carry out a request."""

    text: str


class Goodbye(Message):
    """The controller dismisses the host."""


class JobRequest(BaseModel):
    """The Monarch job that the job supervisor is to hold for pytest.

    It is sent as one line on the job supervisor's standard input, so that the secret is in no
    command line or file. When that input closes, for whatever reason, the run is over.
    """

    job: str | None
    """The job as Monarch serializes it, in hexadecimal. None means processes on this machine."""
    path: list[str]
    """Where the job's class can be imported from."""
    keep: bool
    controller: str
    secret: str = Field(repr=False)
    folder: str
    """pytest's working folder. Hosts that have it start there."""
    environments: list[dict[str, str]]
    """Extra environment variables, for each host."""
