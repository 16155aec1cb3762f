"""The rules that decide where each pass of a seeded sampler starts.

A pass is one iteration over a sampler. docs/torch.md has these rules as a table:

- Until `set_epoch` is called, the epoch advances by itself. An unsharded sampler advances as a pass
  starts. A sharded one advances only as a pass finishes, so that a rank that peeks at a batch stays
  in step with the other ranks.
- After `set_epoch`, the epoch is fixed. A sharded sampler repeats that epoch's order in every pass,
  as torch's does. An unsharded one gives each further pass a new order.
- `seek` and a loaded state start one pass in the middle of an epoch, and later passes follow the
  rules above.

Fabric and Accelerate count epochs from 0 in each process, even after a resume. This module
therefore separates a *number*, which is what a caller passes to `set_epoch`, from the *epoch* that
it stands for. A program resumes either with `seek` or by loading a state:

    seek(5, 100), set_epoch(0)     The next pass is the rest of epoch 5.
    set_epoch(1)                   The next pass is epoch 6.

    set_epoch(0), load a state     If it is from the middle of epoch 5, this pass is the rest of it.
    set_epoch(1)                   The next pass is epoch 6.

    set_epoch(0), load a state     If it is from the end of epoch 5, this pass is empty.
    start another pass             It is epoch 6, and 0 stands for 6 from here on.
    set_epoch(1)                   The next pass is epoch 7, or 6 without the line above.
"""

import dataclasses
from typing import NamedTuple

from jaxsample._interop import MAX_EPOCH, ORDER_VERSION


class Position(NamedTuple):
    """A point in a sampler's order. The field names are also keys of the saved state.

    Attributes:
        epoch: The epoch.
        repeat: The number of earlier passes over this epoch. Each value gives a different order.
        consumed: The number of items that all ranks together have taken.
        order_version: The version of the ordering algorithm. It is an earlier one only in a pass
            that continues a state from an earlier release.
    """

    epoch: int = 0
    repeat: int = 0
    consumed: int = 0
    order_version: int = ORDER_VERSION


class Renumbering(NamedTuple):
    """A number that was passed to `set_epoch`, and the epoch that it stands for."""

    number: int
    epoch: int


@dataclasses.dataclass
class Epochs:
    """The position at which a sampler's next pass starts, and the events that move it.

    Positions are often compared with `is`. A pass keeps the very object that it started from, so
    identity tells whether anything has replaced `upcoming` since, even with an equal value.

    Attributes:
        is_sharded: Whether the sampler serves one rank's share of the order.
        is_endless: Whether a pass continues from one epoch into the next, and so never finishes.
        is_set: Whether `set_epoch` has fixed the epoch, so that it does not advance by itself.
        upcoming: Where the next pass starts.
        seek_position: The position that `seek` chose. It is kept until a pass starts in another
            epoch, so that `set_epoch` can return to it after a peek at the first batch.
        pending_seek_epoch: The epoch that `seek` chose. Unlike `seek_position`, it is cleared as
            soon as any pass starts.
        set_epoch_numbers: The numbers passed to `set_epoch` since the latest `seek`, or since the
            latest pass started.
        renumbering: How the caller's numbers map to epochs, if the two differ.
        applied_early: A number that `_trainers.lightning` applied before the Trainer passed it to
            `set_epoch`, as it starts its loader first. The Trainer's own call is then ignored.
    """

    is_sharded: bool = False
    is_endless: bool = False
    is_set: bool = False
    upcoming: Position = dataclasses.field(default_factory=Position)
    seek_position: Position | None = None
    pending_seek_epoch: int | None = None
    set_epoch_numbers: tuple[int, ...] = ()
    renumbering: Renumbering | None = None
    applied_early: int | None = None

    def set_epoch(self, number: int) -> None:
        """Fix the epoch at the one that `number` stands for."""
        is_already_applied = number == self.applied_early
        self.applied_early = None
        if is_already_applied:
            return
        # A renumbering holds only while the caller repeats its number or counts on by one.
        if self.renumbering and number - self.renumbering.number in (0, 1):
            epoch = self.renumbering.epoch + number - self.renumbering.number
        else:  # Just after a seek, a lower number is taken to come from a count that has restarted.
            epoch = max(number, self.pending_seek_epoch or 0)
        self.is_set = True
        self.set_epoch_numbers += (number,)
        self.go_to(epoch)

    def go_to(self, epoch: int) -> None:
        """Make the next pass start at the beginning of `epoch`, or where `seek` chose in it.

        An endless sampler that is already in `epoch` keeps its position.
        """
        if not (self.is_endless and epoch == self.upcoming.epoch):
            sought = self.seek_position
            self.upcoming = sought if sought and sought.epoch == epoch else Position(epoch)

    def seek(self, position: Position) -> None:
        """Make the next pass start at `position`. Moving to another epoch undoes `set_epoch`."""
        self.is_set &= position.epoch == self.upcoming.epoch
        self.upcoming = self.seek_position = position
        self.pending_seek_epoch, self.set_epoch_numbers = position.epoch, ()
        self.renumbering = self.applied_early = None

    def record_start(self) -> None:
        """Record that a pass has started from `upcoming`."""
        start = self.upcoming
        # From here on, the caller's latest number stands for the epoch of this pass.
        if self.set_epoch_numbers:
            number = self.set_epoch_numbers[-1]
            self.renumbering = None if number == start.epoch else Renumbering(number, start.epoch)
        elif self.renumbering:
            self.renumbering = Renumbering(self.renumbering.number, start.epoch)
        if self.seek_position and self.seek_position.epoch != start.epoch:
            self.seek_position = None
        self.pending_seek_epoch, self.set_epoch_numbers = None, ()
        if not (self.is_sharded or self.is_endless):
            self.upcoming = self._start_after(start)

    def record_finish(self, start: Position) -> None:
        """Record that the pass that began at `start` has yielded its last item."""
        is_unmoved_since_start = self.upcoming is start
        # A shard advances here, unless a later `seek` or a change of epoch chose its next pass.
        shard_must_advance = (
            self.is_sharded and self.upcoming.epoch == start.epoch and not self.starts_at_seek
        )
        if is_unmoved_since_start or shard_must_advance:
            self.upcoming = self._start_after(start)

    def record_load(self, saved: Position, was_set: bool, was_finished: bool) -> None:
        """Record that a pass has started from a saved state.

        Args:
            saved: The position in the state.
            was_set: Whether `set_epoch` had fixed the epoch when the state was saved.
            was_finished: Whether nothing remains to be read of the saved pass.
        """
        number = self.set_epoch_numbers[-1] if self.set_epoch_numbers else None
        if number is not None and number > saved.epoch:
            # The caller has chosen a later epoch. The loaded pass must not use up that choice, as
            # `record_start` would, because it is meant for the pass that follows.
            return
        self.is_set = was_set or number == saved.epoch
        self.upcoming, self.seek_position = saved, None
        self.record_start()
        # A 0 counts as a restart even if the state is from epoch 0, as it cannot be told from one.
        if was_finished and number is not None and (number < saved.epoch or number == 0):
            # The caller's count has restarted, and `number` stands for the epoch that is over. The
            # next pass is the epoch after it, whether or not `set_epoch(number + 1)` comes first.
            self.upcoming = Position(saved.epoch + 1)
            self.renumbering = Renumbering(number, saved.epoch)
        elif self.is_sharded and not self.is_endless:
            # If the loaded pass is abandoned, the next one reads the whole epoch.
            self.upcoming = Position(saved.epoch)

    @property
    def starts_at_seek(self) -> bool:
        """Whether the next pass starts where `seek` chose."""
        return self.upcoming is self.seek_position

    def for_shard(self) -> "Epochs":
        """Return a copy for a new shard, which keeps only what `set_epoch` or `seek` chose.

        Progress from earlier passes is dropped, because ranks may have made different passes.
        """
        start = self.seek_position or Position()
        shard = dataclasses.replace(self, is_sharded=True, upcoming=start)
        if self.is_set:
            shard.go_to(self.upcoming.epoch)
        return shard

    def _start_after(self, start: Position) -> Position:
        """Return the start of the pass that follows the one that began at `start`."""
        if not self.is_set:
            return Position((start.epoch + 1) % (MAX_EPOCH + 1))
        return Position(start.epoch, 0 if self.is_sharded else start.repeat + 1)
