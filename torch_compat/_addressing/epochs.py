"""Where each pass of a seeded sampler starts. docs/torch.md has these rules as a table."""

import dataclasses
from typing import NamedTuple

from jaxsample.streams._base import MAX_EPOCH


class Position(NamedTuple):
    epoch: int = 0
    repeat: int = 0  # earlier passes over this epoch; each count has an order of its own
    consumed: int = 0  # items, over all ranks


@dataclasses.dataclass
class Epochs:
    """The position of the next pass, and what moves it.

    Fabric and Accelerate count epochs from 0 in each process, even after a resume. So a number
    below the resumed epoch stands for that epoch, and the next number for the next one.
    """

    is_sharded: bool = False
    is_endless: bool = False
    is_set: bool = False  # by `set_epoch`, after which the epoch no longer runs on
    upcoming: Position = dataclasses.field(default_factory=Position)
    sought: Position | None = None  # from `seek`, until a pass from there finishes
    is_resuming: bool = False  # between `seek` and the next pass
    asked: tuple[int, ...] = ()  # the numbers given to `set_epoch` since a pass last began
    renumbered: tuple[int, int] | None = None  # a caller's number, and the epoch it stood for
    set_early: int | None = None  # a number that was applied before the trainer's own call

    def set_epoch(self, number: int) -> None:
        if number == self.set_early:
            return
        epoch = number
        if self.is_resuming:
            epoch = max(number, self.upcoming.epoch)
        elif self.renumbered and number - self.renumbered[0] in (0, 1):
            epoch = self.renumbered[1] + number - self.renumbered[0]
        self.is_set, self.asked, self.set_early = True, (*self.asked, number), None
        self.go_to(epoch)

    def go_to(self, epoch: int) -> None:
        """Start `epoch` again, or the part of it that `seek` chose."""
        if self.is_endless and epoch == self.upcoming.epoch:
            return
        if not (self.sought and self.sought.epoch == epoch):
            self.sought, self.is_resuming = None, False
        self.upcoming = self.sought or Position(epoch)

    def seek(self, position: Position) -> None:
        self.is_set &= position.epoch == self.upcoming.epoch
        self.upcoming = self.sought = position
        self.is_resuming, self.asked, self.renumbered, self.set_early = True, (), None, None

    def begin(self) -> None:
        """A pass has started from `upcoming`."""
        start = self.upcoming
        if self.asked:
            self.renumbered = (
                (self.asked[-1], start.epoch) if self.asked[-1] < start.epoch else None
            )
        self.is_resuming, self.asked = False, ()
        if not (self.is_sharded or self.is_endless):
            self.upcoming = self._after(start)

    def finish(self, start: Position) -> None:
        """The pass from `start` has handed out its last item."""
        if self.sought is start:
            self.sought = None
        has_stayed = (
            self.upcoming.epoch == start.epoch if self.is_sharded else self.upcoming is start
        )
        if has_stayed and self.sought is None:
            self.upcoming = self._after(start)

    def load(self, saved: Position, was_set: bool, was_finished: bool) -> None:
        """A pass has started from a saved state."""
        number = self.asked[-1] if self.asked else None
        if number is not None and number > saved.epoch:
            return  # the caller has chosen a later epoch for the passes that follow
        self.is_set, self.upcoming, self.sought = was_set or number == saved.epoch, saved, None
        self.begin()
        if was_finished and number is not None and (number < saved.epoch or number == 0):
            # The first epoch of a count that restarted is the one after the finished pass.
            self.upcoming, self.asked = Position(saved.epoch + 1), (number,)
        elif self.is_sharded and not self.is_endless:
            self.upcoming = Position(saved.epoch)

    def for_shard(self) -> "Epochs":
        """Only what `set_epoch` or `seek` chose, as ranks may have made different passes."""
        start = self.sought or Position(self.upcoming.epoch if self.is_set else 0)
        return dataclasses.replace(self, is_sharded=True, upcoming=start)

    def _after(self, start: Position) -> Position:
        if not self.is_set:
            return Position((start.epoch + 1) % (MAX_EPOCH + 1))
        return Position(start.epoch, 0 if self.is_sharded else start.repeat + 1)
