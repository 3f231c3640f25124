"""What a command's supervisor and its training processes tell each other, besides the steps."""

from pydantic import BaseModel, JsonValue

from pytest_recbench.protocol.launching import Job
from pytest_recbench.protocol.messages import Message
from pytest_recbench.records.baselines import Criteria


class Assignment(BaseModel):
    """What each of the command's processes is to know of the test."""

    address: str
    """Of the supervisor's socket, in the abstract namespace."""
    job: Job
    project: str
    cwd: str
    test_file: str
    prefix: str
    """Of the Python environment that this side stands for."""
    step_on: str | None
    samples: int | None
    cycle: int
    workload: JsonValue
    criteria: Criteria


class Training(Message):
    """A process has come to the end of a step."""

    rank: int
    world_size: int


class Peers(Message):
    """All ranks have, and these are their process ids."""

    pids: list[int]
