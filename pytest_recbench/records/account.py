"""What a run's account says beyond its results: what was allowed, and what went missing."""

from pytest_recbench.records.baselines import Stored

GONE = "its test is gone"


class Permission(Stored):
    """An allowance, as reports show it."""

    text: str
    source: str
    """Such as `--recbench-allow`, `commit 1a2b3c4d5e6f`, or the path of an updated baseline."""

    def __str__(self) -> str:
        return f"{self.source} ({self.text})"


class Missing(Stored):
    """A benchmark that the baselines or the paired revision have, and that was not checked."""

    reason: str
    allowed_by: Permission | None = None
    fails: bool = False
    """Whether it fails the run."""
