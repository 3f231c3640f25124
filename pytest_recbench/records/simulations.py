"""What a simulated result says beyond its metrics."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class Stretch(NamedTuple):
    """All of one kind of work on the critical path, per step."""

    phase: str
    name: str
    communicates: bool
    seconds: float

    def __str__(self) -> str:
        return (
            self.name if self.phase in ("", "other", self.name) else f"{self.name} in {self.phase}"
        )


class DeviceForecast(BaseModel):
    """Of the ranks that one captured rank stands for."""

    model_config = ConfigDict(extra="forbid")

    ranks: str
    rank: int
    """The fullest of them, whose memory this is."""
    busy: float
    """Seconds of compute per step."""
    at_peak: dict[str, int]
    memory: list[tuple[float, int]]


class Simulation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    calibrated: bool
    room: int
    """A device's memory, without what is reserved."""
    memory_range: tuple[int, int] | None = None
    """What the fullest device needs: its live tensors, and the most that it may come to."""
    critical_path: list[Stretch]
    """The longest first."""
    exposed_communication: float
    imbalance: float
    """How much longer the busiest rank computes than the average one."""
    devices: list[DeviceForecast]
    overflow: str | None = None
