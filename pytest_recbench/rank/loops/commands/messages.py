"""The start-up messages between a command's supervisor and its training processes."""

from pydantic import BaseModel, JsonValue

from pytest_recbench.protocol.launching import Job
from pytest_recbench.protocol.messages import Message
from pytest_recbench.records.baselines import Criteria


class Assignment(BaseModel):
    """The description of the test, which each of the command's processes reads from a file."""

    address: str
    """The supervisor's Unix socket, in the abstract namespace."""
    job: Job
    project: str
    cwd: str
    test_file: str
    prefix: str
    """The `sys.prefix` of the Python environment that this side is meant to run in."""
    step_on: str | None
    samples: int | None
    cycle: int
    workload: JsonValue
    criteria: Criteria


class Training(Message):
    """Sent to the supervisor by a process that has reached its first step boundary."""

    rank: int
    world_size: int


class Peers(Message):
    """The reply to `Training` once all ranks have sent it, with their process ids."""

    pids: list[int]
