"""The process groups that a communication benchmark makes, and destroys."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch.distributed as dist

from pytest_recbench.rank.world import World
from pytest_recbench.settings.communication import Groups


@dataclass(frozen=True)
class Team:
    """The group in which this rank runs a collective.

    A rank that is left out of every group has `group` None, and the members of the first group.
    """

    rank: int
    members: list[int]
    group: dist.ProcessGroup | None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def position(self) -> int:
        return self.members.index(self.rank)


class GroupMaker:
    """Makes the process groups that one test needs, and destroys them when the test ends."""

    def __init__(self, world: World, *, graphed: bool = False) -> None:
        """With `graphed`, never use the default group: CUDA graph capture slows it for good."""
        self._world = world
        self._made: list[dist.ProcessGroup] = []
        self._default_is_taken = graphed

    def group(self, members: Sequence[int]) -> dist.ProcessGroup | None:
        """Return a process group of `members` that has not been handed out before.

        All ranks must call this, and those outside it get None.
        """
        if len(members) == self._world.size and not self._default_is_taken:
            self._default_is_taken = True
            return self._world.group
        group = self._world.new_group(members)
        if group:
            self._made.append(group)
        return group

    def team(self, layout: Groups) -> Team:
        """Make every group of the layout, and return the team that this rank is in."""
        rank = self._world.rank
        every = layout.members(self._world.size, int(os.environ["LOCAL_WORLD_SIZE"]))
        teams = [Team(rank, members, self.group(members)) for members in every]
        return next((team for team in teams if team.group), teams[0])

    def close(self) -> None:
        """Destroy the groups that were made, so that the rank can be reused for the next test."""
        while self._made:
            dist.destroy_process_group(self._made.pop())
