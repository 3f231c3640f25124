"""The folder of files that a command's processes share with their supervisor.

Every Python process of the command imports this module, so it uses only the standard library.
"""

from dataclasses import dataclass
from pathlib import Path

VARIABLE = "RECBENCH_ATTACH"
"""Holds the folder's path. `recbench.pth` uses it in a process whose PYTHONPATH was replaced."""


@dataclass(frozen=True)
class Folder:
    """The paths of the files in that folder."""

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
        """Holds the credentials in the command's variables, each as NAME=value and a zero byte."""
        return self.path / "credentials"

    @property
    def store(self) -> Path:
        return self.path / "store"

    def stack(self, pid: int) -> Path:
        """Return the file for a process's stack dumps, which exists once it has imported torch."""
        return self.path / f"stack{pid}"

    def steps(self, pid: int) -> Path:
        """Return the file that counts a process's measured steps, and survives its exit."""
        return self.path / f"steps{pid}"

    def port(self, number: int) -> Path:
        """Return the symlink whose target is the number of the port that replaces this one."""
        return self.path / f"port{number}"
