"""A pass, which is one iteration over a sampler: what it yields, and how far it has come.

A pass yields *units*, which are single items or, for a batched sampler, batches. It computes them
in *blocks* of many units, and the consumer reads each block through a built-in iterator, so that no
Python code runs for a unit. Nothing counts the units as they go by. Instead, a pass finds its
position by asking that iterator how much of the block is left.
"""

import array
import dataclasses
import operator
import weakref
from collections.abc import Iterator, MutableSequence
from typing import Any, NamedTuple

import numpy as np

from jaxsample._interop import with_order_version
from torch_compat._iteration.batching import Batching
from torch_compat._iteration.orders import Order
from torch_compat._iteration.reader import Reader
from torch_compat._sampler_state.epochs import Position
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._tuning import MAX_ITEMS_AHEAD, MIN_ITEMS_AHEAD


class _Block(NamedTuple):
    """The units that a pass computed last."""

    end: int  # The number of units in the pass up to the end of this block.
    units: MutableSequence[Any]
    unread: Iterator[Any]  # The iterator over `units` that the consumer reads.


@dataclasses.dataclass(eq=False)
class Pass:
    """One rank's share of an order, from `start` on.

    Attributes:
        order: What the pass reads.
        seed: The 64-bit seed, which replaces that of the order's stream.
        start: Where the pass begins.
        shard: Which positions of the order belong to this rank.
        is_endless: Whether the pass continues from one epoch into the next.
        batching: How to group the items into batches, or None for single items.
        iterator: A weak reference to what reads this pass. It dies if the pass is abandoned.
        is_counted: Whether the pass moves its sampler's epoch. One that a loader only skips
            through does not.
        unit_size: The batch size, or 1 for single items.
        num_items: This rank's items from `start` to the end of the epoch. Only for a finite pass.
        num_units: The number of units that those items make.
    """

    order: Order
    seed: int
    start: Position
    shard: ShardSpec
    is_endless: bool
    batching: Batching | None
    iterator: weakref.ref[object] | None = None
    is_counted: bool = True

    def __post_init__(self) -> None:
        if self.is_endless and not self.order.length:
            raise ValueError("an endless sampler needs at least one item")
        if self.batching and self.batching.tensors and self.order.is_ragged:
            raise TypeError("batches of different sizes do not make a tensor")
        self.unit_size = self.batching.size if self.batching else 1
        self.num_items = self.shard.count(self.order.length - self.start.consumed)
        self.num_units = self.batching.count(self.num_items) if self.batching else self.num_items
        epoch, repeat, _, order_version = self.start
        # A stream hashes any seed that is wider than 64 bits. So a further pass over an epoch, for
        # which `repeat` is positive, gets an order that is unrelated to that of any epoch.
        seed, stride = (repeat << 64) | self.seed, self.shard.replicas
        stream = with_order_version(self.order.stream, order_version)
        self.reader = Reader(stream, seed, epoch, stride, self.is_endless, self.order.chunking)
        self._max_items_ahead = MAX_ITEMS_AHEAD
        self._block = _Block(0, [], iter(()))

    def units_taken(self) -> int:
        """Return the number of units that the consumer has taken from this pass."""
        end, units, unread = self._block
        if isinstance(units, array.array):
            # An array's iterator cannot tell how much is left, but a list's can, so move the rest
            # into a list. That exhausts the consumer's iterator, and `next_block` returns this one.
            rest: list[Any] = []
            self._block = _Block(end, rest, iter(rest))
            rest.extend(unread)
        return end - operator.length_hint(self._block.unread)

    def is_running(self) -> bool:
        """Return whether the pass has units left, and its iterator is still alive."""
        return bool(self.iterator and self.iterator() and self.units_remaining())

    def position(self) -> Position:
        """Return the position reached, assuming that every rank has taken as many units."""
        consumed = self.start.consumed + self.units_taken() * self.unit_size * self.shard.replicas
        limit = consumed if self.is_endless else self.order.length
        return self.start._replace(consumed=min(consumed, limit))

    def units_remaining(self) -> int:
        """Return the units left in the epoch or, if endless, until the data is next read again."""
        if not self.is_endless:
            return self.num_units - self.units_taken()
        interval = self.order.refresh_interval
        items_left = interval - self.position().consumed % interval
        return -(-items_left // (self.unit_size * self.shard.replicas))

    def next_block(self, max_units: int) -> Iterator[Any]:
        """Return an iterator over the next units.

        A newly computed block holds at most `max_units` of them, but always at least one.
        """
        taken, batch_size = self.units_taken(), self.batching.size if self.batching else None
        if operator.length_hint(unread := self._block.unread):
            return unread  # `units_taken` has moved the rest of the last block to this iterator.
        max_items = min(self.order.block_size(batch_size), self._max_items_ahead)
        unit_count = max(min(max_items // self.unit_size, max_units), 1)
        self._max_items_ahead = min(2 * self._max_items_ahead, MAX_ITEMS_AHEAD)
        item_count = unit_count * self.unit_size
        if not self.is_endless:  # The last batch may be short.
            item_count = min(item_count, self.num_items - taken * self.unit_size)
        units = self._read_block(self.position().consumed, item_count)
        unread = iter(units)
        self._block = _Block(taken + unit_count, units, unread)
        return unread

    def discard_unread(self) -> None:
        """Drop the units that were computed but not yet taken, because their data has changed."""
        taken = self.units_taken()  # This may replace `_block`, so it comes first.
        units = self._block.units
        self._block = _Block(taken, [], iter(()))
        del units[:]  # Emptying the block in place ends the iterator that the consumer holds.
        # The data may soon change again, so start again from small blocks.
        self._max_items_ahead = MIN_ITEMS_AHEAD

    def sort_keys(self) -> np.ndarray:
        """Return `Order.sort_keys` for all the indices that this pass yields."""
        first = self.start.consumed + self.shard.rank
        count = min(self.num_items, self.num_units * self.unit_size)  # Without a dropped batch.
        return self.order.sort_keys(self.reader, first, count, self.shard)

    def _read_block(self, consumed: int, count: int) -> MutableSequence[Any]:
        """Return this rank's next `count` items as units, once all ranks have taken `consumed`."""
        first = consumed + self.shard.rank
        items = self.order.read(self.reader, first, count, self.shard)
        if self.batching:
            step = consumed // (self.unit_size * self.shard.replicas)
            return self.batching.make_batches(items, self.order.as_python, self.reader, first, step)
        if items.ndim > 1 or items.dtype == object:
            return self.order.as_python(items)
        # An array is faster than a list, as it makes each Python integer just before it is used.
        return array.array(items.dtype.char, items.tobytes())
