"""Where each pass of a seeded sampler starts. docs/torch.md has these rules as a table."""

import dataclasses
from typing import NamedTuple

from jaxsample._interop import MAX_EPOCH, ORDER_VERSION


class Position(NamedTuple):
    epoch: int = 0
    repeat: int = 0  # earlier passes over this epoch; each count has an order of its own
    consumed: int = 0  # items, over all ranks
    order_version: int = ORDER_VERSION  # an earlier one only in the rest of a saved pass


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
    seek_position: Position | None = None  # kept until a pass starts in another epoch
    resume_epoch: int | None = None  # that of a `seek` after which no pass has started yet
    requests: tuple[int, ...] = ()  # the numbers given to `set_epoch` since a pass last started
    renumbering: tuple[int, int] | None = None  # a caller's number, and the epoch it stood for
    applied_early: int | None = None  # a number that a trainer has yet to give to `set_epoch`

    def set_epoch(self, number: int) -> None:
        is_applied, self.applied_early = number == self.applied_early, None
        if is_applied:
            return
        epoch = max(number, self.resume_epoch or 0)
        if self.renumbering and number - self.renumbering[0] in (0, 1):
            epoch = self.renumbering[1] + number - self.renumbering[0]
        self.is_set, self.requests = True, (*self.requests, number)
        self.go_to(epoch)

    def go_to(self, epoch: int) -> None:
        """Start `epoch` again, or the part of it that `seek` chose."""
        if not (self.is_endless and epoch == self.upcoming.epoch):
            sought = self.seek_position
            self.upcoming = sought if sought and sought.epoch == epoch else Position(epoch)

    def seek(self, position: Position) -> None:
        self.is_set &= position.epoch == self.upcoming.epoch
        self.upcoming = self.seek_position = position
        self.resume_epoch, self.requests = position.epoch, ()
        self.renumbering = self.applied_early = None

    def begin(self) -> None:
        """A pass has started from `upcoming`."""
        start = self.upcoming
        if self.requests:
            number = self.requests[-1]
            self.renumbering = None if number == start.epoch else (number, start.epoch)
        elif self.renumbering:
            self.renumbering = self.renumbering[0], start.epoch
        if self.seek_position and self.seek_position.epoch != start.epoch:
            self.seek_position = None
        self.resume_epoch, self.requests = None, ()
        if not (self.is_sharded or self.is_endless):
            self.upcoming = self._after(start)

    def finish(self, start: Position) -> None:
        """The pass from `start` has handed out its last item."""
        is_waiting = self.is_sharded and self.upcoming.epoch == start.epoch and not self.is_sought
        if is_waiting or self.upcoming is start:
            self.upcoming = self._after(start)

    def load(self, saved: Position, was_set: bool, was_finished: bool) -> None:
        """A pass has started from a saved state."""
        number = self.requests[-1] if self.requests else None
        if number is not None and number > saved.epoch:
            return  # the caller has chosen a later epoch for the passes that follow
        self.is_set = was_set or number == saved.epoch
        self.upcoming, self.seek_position = saved, None
        self.begin()
        if was_finished and number is not None and (number < saved.epoch or number == 0):
            # The first epoch of a count that restarted is the one after the finished pass.
            self.upcoming, self.renumbering = Position(saved.epoch + 1), (number, saved.epoch)
        elif self.is_sharded and not self.is_endless:
            self.upcoming = Position(saved.epoch)

    @property
    def is_sought(self) -> bool:
        """Whether the next pass starts where `seek` chose."""
        return self.upcoming is self.seek_position

    def for_shard(self) -> "Epochs":
        """Only what `set_epoch` or `seek` chose, as ranks may have made different passes."""
        start = self.seek_position or Position()
        shard = dataclasses.replace(self, is_sharded=True, upcoming=start)
        if self.is_set:
            shard.go_to(self.upcoming.epoch)
        return shard

    def _after(self, start: Position) -> Position:
        if not self.is_set:
            return Position((start.epoch + 1) % (MAX_EPOCH + 1))
        return Position(start.epoch, 0 if self.is_sharded else start.repeat + 1)
