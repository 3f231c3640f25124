"""The folder through which a command's processes find their supervisor, and leave it word."""

from dataclasses import dataclass
from pathlib import Path

VARIABLE = "RECBENCH_ATTACH"
"""Names it. `recbench.pth` puts it back on the path of a process whose PYTHONPATH was replaced."""


@dataclass(frozen=True)
class Folder:
    """Its files. Only the standard library is imported, as every Python process comes here."""

    path: Path

    @property
    def assignment(self) -> Path:
        return self.path / "assignment.json"

    @property
    def redirect(self) -> Path:
        """Exists if the project is to be imported from another revision."""
        return self.path / "redirect.json"

    @property
    def refusal(self) -> Path:
        """Says why a process that has imported torch cannot be measured."""
        return self.path / "refusal"

    @property
    def training(self) -> Path:
        """Exists once the processes that train are known."""
        return self.path / "training"

    @property
    def credentials(self) -> Path:
        """Holds those that the command has put into variables, as NAME=value and a zero byte."""
        return self.path / "credentials"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def stack(self, pid: int) -> Path:
        """Exists once that process has imported torch."""
        return self.path / f"stack{pid}"

    def steps(self, pid: int) -> Path:
        """Holds the number of steps that it has taken for the controller, however it ends."""
        return self.path / f"steps{pid}"

    def port(self, number: int) -> Path:
        """A link to the number of the port that is used in place of this one."""
        return self.path / f"port{number}"
