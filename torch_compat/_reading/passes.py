"""One pass over a sampler: the iterator, and where it stands."""

import dataclasses
import itertools
from collections.abc import Iterator, MutableSequence
from typing import Any, NamedTuple, Protocol, cast

from torch_compat._addressing.state import State
from torch_compat._reading.batching import Batching

# After a change of data few items are computed early, and then twice as many each time.
_JUST_AHEAD = 256
_FAR_AHEAD = 2**20


@dataclasses.dataclass(eq=False)
class Cursor:
    """Where a pass starts."""

    epoch: int = 0
    consumed: int = 0  # items over all ranks
    is_chosen: bool = False  # by set_epoch


class Share(NamedTuple):
    """A rank's part of the order."""

    replicas: int = 1
    rank: int = 0
    pad: bool = False
    drop: bool = False

    def count(self, remaining: int) -> int:
        """This rank's items among the last `remaining` positions."""
        rounds, rest = divmod(remaining, self.replicas)
        return rounds + (not self.drop and rest > (0 if self.pad else self.rank))


class Source(Protocol):
    """An epoch's items, for one pass."""

    @property
    def block(self) -> int:
        """How many items to compute at a time. A larger batch is computed whole."""

    def read(self, consumed: int, count: int, batching: Batching | None) -> MutableSequence[Any]:
        """This rank's next `count` items, singly or in batches."""


class Owner(Protocol):
    """What a pass needs of its sampler."""

    _share: Share

    def _upcoming(self) -> Cursor: ...
    def _begin(self, progress: "Progress", loaded: Cursor | None) -> tuple[Cursor, Cursor]: ...
    def _end(self, cursor: Cursor) -> None: ...
    def _limit(self) -> int | None: ...
    def _source(self, epoch: int, batching: Batching | None) -> Source: ...
    def _identity(self) -> State: ...
    def _save(self, identity: State, epoch: int, consumed: int) -> State: ...
    def _restore(self, state: State) -> Cursor: ...


class Progress:
    """Hands a pass its units in blocks, and counts those that were taken."""

    def __init__(self, owner: Owner, batching: Batching | None) -> None:
        self._owner, self._batching = owner, batching
        self._unit = batching.size if batching else 1
        self.start: Cursor | None = None
        self._is_closed = False
        self._block: MutableSequence[Any] = []
        self._most_ahead = _FAR_AHEAD
        self._rewind(0)

    def discard_unread(self) -> None:
        """Compute again what was not yet taken, because its data has changed."""
        self._rewind(self._taken())
        self._most_ahead = _JUST_AHEAD

    def _taken(self) -> int:
        # The pickled form of a sequence's iterator holds its index, unless it is exhausted.
        index: Any = self._unread.__reduce__()[2:]
        return self._handed - (len(self._block) - index[0] if index else 0)

    def _rewind(self, units: int) -> None:
        self._handed = units
        del self._block[:]  # in place, so that the chain that reads it moves on
        self._unread: Iterator[Any] = iter(self._block)

    def begin(self, loaded: Cursor | None = None) -> None:
        self.start, self.cursor = self._owner._begin(self, loaded)
        self._rewind(0)
        # Taken now, as a dataset may grow while the pass runs.
        self._limit, self._identity = self._owner._limit(), self._owner._identity()
        self._source = self._owner._source(self.start.epoch, self._batching)
        if loaded and self._total() == 0:
            self._end()

    def place(self) -> tuple[int, int]:
        """The epoch, and the items that all ranks together have taken from it."""
        if self.start is None:
            upcoming = self._owner._upcoming()
            return upcoming.epoch, upcoming.consumed
        consumed = self._consumed(self._taken())
        return self.start.epoch, consumed if self._limit is None else min(consumed, self._limit)

    def state_dict(self) -> State:
        identity = self._owner._identity() if self.start is None else self._identity
        return self._owner._save(identity, *self.place())

    def load_state_dict(self, state: State) -> None:
        if self._is_closed:
            raise RuntimeError("this iterator is exhausted: load the state into a new one")
        self.begin(self._owner._restore(state))

    def __iter__(self) -> "Progress":
        return self

    def __next__(self) -> Iterator[Any]:
        if self.start is None:
            self.begin()
        assert self.start is not None
        total = self._total()
        if self._handed == total:
            self._end()
            self._is_closed = True
            raise StopIteration
        units = max(min(self._source.block, self._most_ahead) // self._unit, 1)
        self._most_ahead = min(2 * self._most_ahead, _FAR_AHEAD)
        count = units * self._unit
        if total is not None:
            # The last unit comes alone and ends the pass, as a loop over len() asks for no more.
            units = max(min(units, total - self._handed - 1), 1)
            count = min(units * self._unit, self._items() - self._handed * self._unit)
        self._block = self._source.read(self._consumed(self._handed), count, self._batching)
        self._unread = iter(self._block)
        self._handed += units
        # Unless the first rank has one unit in all, and a look at it would be a whole pass.
        if self._handed == total and (self._total(self._owner._share._replace(rank=0)) or 0) > 1:
            self._end()
        return self._unread

    def _consumed(self, units: int) -> int:
        assert self.start is not None
        return self.start.consumed + units * self._unit * self._owner._share.replicas

    def _items(self, share: Share | None = None) -> int:
        assert self._limit is not None
        return (share or self._owner._share).count(self._limit - self._consumed(0))

    def _total(self, share: Share | None = None) -> int | None:
        if self._limit is None:
            return None
        return self._batching.count(self._items(share)) if self._batching else self._items(share)

    def _end(self) -> None:
        self._owner._end(self.cursor)


class Pass(itertools.chain):  # a chain, so that no Python frame runs for an index
    """An iterator over one pass, whose state can be saved and loaded in O(1)."""

    _progress: Progress

    @classmethod
    def over(cls, owner: Owner, batching: Batching | None) -> "Pass":
        progress = Progress(owner, batching)
        iterator = cast("Pass", cls.from_iterable(progress))
        iterator._progress = progress
        return iterator

    def state_dict(self) -> State:
        """Where this pass stands, as plain Python values that are the same on every rank."""
        return self._progress.state_dict()

    def load_state_dict(self, state: State) -> None:
        """Go on from `state`, with any number of ranks and any batch size.

        A damaged state, or one from another configuration, raises a `ValueError` that names the
        field, and changes nothing.
        """
        self._progress.load_state_dict(state)

    def __reduce__(self) -> Any:
        raise TypeError("an iterator does not pickle: save its state_dict(), or pickle the sampler")
