"""One pass over an order: handing it out in blocks, and knowing how far it has come."""

import array
import dataclasses
import operator
import weakref
from collections.abc import Iterator, MutableSequence
from typing import Any

import numpy as np

from jaxsample._interop import in_order_version
from torch_compat._addressing.epochs import Position
from torch_compat._addressing.shards import ShardSpec
from torch_compat._reading.batching import Batching
from torch_compat._reading.orders import Order
from torch_compat._reading.reader import Reader
from torch_compat._tuning import MAX_ITEMS_AHEAD, MIN_ITEMS_AHEAD


@dataclasses.dataclass(eq=False)
class Pass:
    """A rank's items from `start` on, in units: single items, or batches."""

    order: Order
    seed: int
    start: Position
    shard: ShardSpec
    is_endless: bool
    batching: Batching | None
    iterator: weakref.ref[Any] | None = None  # dead once the pass is abandoned
    is_counted: bool = True  # towards its sampler's epochs

    def __post_init__(self) -> None:
        if self.is_endless and not self.order.length:
            raise ValueError("an endless sampler needs at least one item")
        if self.batching and self.batching.tensors and self.order.is_ragged:
            raise TypeError("batches of different sizes do not make a tensor")
        self.unit = self.batching.size if self.batching else 1
        self.items = self.shard.count(self.order.length - self.start.consumed)
        self.units = self.batching.count(self.items) if self.batching else self.items
        epoch, repeat, _, order_version = self.start
        # Seeds above 64 bits are hashed, so a repeat's order is unrelated to any epoch's.
        seed, stride = repeat << 64 | self.seed, self.shard.replicas
        stream = in_order_version(self.order.stream, order_version)
        self.reader = Reader(stream, seed, epoch, stride, self.is_endless, self.order.chunking)
        self._most_ahead = MAX_ITEMS_AHEAD
        # The units computed so far, the last block of them, and the iterator that is reading it.
        self._block: tuple[int, MutableSequence[Any], Iterator[Any]] = 0, [], iter(())

    def taken(self) -> int:
        computed, block, unread = self._block
        if isinstance(block, array.array):
            # An array's iterator cannot tell how much is left. A list's can, so move the rest.
            rest: list[Any] = []
            self._block = computed, rest, iter(rest)
            rest.extend(unread)
        return computed - operator.length_hint(self._block[2])

    def is_running(self) -> bool:
        return bool(self.iterator and self.iterator() and self.remaining())

    def position(self) -> Position:
        """Where a pass would start that went on from this one."""
        consumed = self.start.consumed + self.taken() * self.unit * self.shard.replicas
        limit = consumed if self.is_endless else self.order.length
        return self.start._replace(consumed=min(consumed, limit))

    def remaining(self) -> int:
        """The units left in this epoch or, if the pass is endless, before its data is read anew."""
        if not self.is_endless:
            return self.units - self.taken()
        left = self.order.stretch - self.position().consumed % self.order.stretch
        return -(-left // (self.unit * self.shard.replicas))

    def next_block(self, most_units: int) -> Iterator[Any]:
        taken, batch_size = self.taken(), self.batching.size if self.batching else None
        if operator.length_hint(unread := self._block[2]):  # which `taken` has moved
            return unread
        size = min(self.order.block_size(batch_size), self._most_ahead)
        units = max(min(size // self.unit, most_units), 1)
        self._most_ahead = min(2 * self._most_ahead, MAX_ITEMS_AHEAD)
        count = units * self.unit
        if not self.is_endless:
            count = min(count, self.items - taken * self.unit)
        block = self._read_block(self.position().consumed, count)
        unread = iter(block)
        self._block = taken + units, block, unread
        return unread

    def discard_unread(self) -> None:
        """Compute again what was not yet taken, because its data has changed."""
        taken, block = self.taken(), self._block[1]
        self._block = taken, [], iter(())
        del block[:]  # in place, which ends the iterator that is reading it
        self._most_ahead = MIN_ITEMS_AHEAD

    def places(self) -> np.ndarray:
        """Where each index of this pass stands in the global order; negative for padding."""
        first, count = (
            self.start.consumed + self.shard.rank,
            min(self.items, self.units * self.unit),
        )
        return self.order.places(self.reader, first, count, self.shard)

    def _read_block(self, consumed: int, count: int) -> MutableSequence[Any]:
        first = consumed + self.shard.rank
        items = self.order.read(self.reader, first, count, self.shard)
        if self.batching:
            step = consumed // (self.unit * self.shard.replicas)
            return self.batching.make(items, self.order.as_python, self.reader, first, step)
        if items.ndim > 1 or items.dtype == object:
            return self.order.as_python(items)
        # Quicker than a list, as each Python integer is made just before it is used.
        return array.array(items.dtype.char, items.tobytes())
