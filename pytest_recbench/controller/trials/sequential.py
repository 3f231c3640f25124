"""Pairing by alternating launches."""

from pytest_recbench.controller.trials.launch import Launch
from pytest_recbench.controller.trials.paired import PairedTrial, imports_of
from pytest_recbench.controller.trials.stored import LaunchByLaunch


class SequentialTrial(PairedTrial, LaunchByLaunch):
    """One group at a time, for models that fill the device."""

    def shares_groups(self) -> bool:
        """Each group ends before the other side's starts, so none is left to share."""
        return False

    def begin(self) -> None:
        first = self.launches[0]
        self.start(first, count=True)
        imports = imports_of(first.side)
        self.take(first, count=True)
        theirs = self._launch_theirs(count=True)
        self.start(theirs, count=True)
        self._check_imports(imports)
        with self._blaming_control():
            self.take(theirs, count=True)

    def relaunch(self, *, count: bool) -> None:
        # ABBA, so that a steady drift cancels.
        ours_first = len(self.launches) % 2 == 0
        for ours in (ours_first, not ours_first):
            if ours:
                self.take(self.launch_again(count=count), count=count)
            else:
                theirs = self._launch_theirs(count=count)
                with self._blaming_control():
                    self.take(theirs, count=count)

    def advance(self, until: float) -> bool:
        if len(self.launches) == 1:
            self.relaunch(count=False)  # One pair cannot end in `unchanged`, whatever the budget.
            return True
        return super().advance(until)

    def take(self, launch: Launch, *, count: bool) -> None:
        super().take(launch, count=count)
        launch.side.rest()
