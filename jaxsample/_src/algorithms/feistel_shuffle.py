"""A random permutation of `range(n)` that is evaluated one position at a time.

Up to 64 items it is a Fisher-Yates shuffle, in which each position is followed through the swaps. A
larger range is laid out in a nearly square grid whose last row may be short. Rounds then alternate
between rotating each row and rotating each column, by a keyed hash of that row's or column's index.
This is a Feistel network on exactly n cells, so it needs no cycle walking.

Every swap and rotation is a bijection, so the result is always a permutation. In the Feistel
network, the items at any two positions are within about 1e-5 of independent. Full rows have an even
length, so rotating one can change the parity, and odd and even permutations are equally likely.

Each position takes O(1) time, and no table of n items is stored.

Shuffles must give the same indices in every release, and tests compare them with recorded values.
So no constant here may change.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import counters
from jaxsample._src.backend.jax_export import is_symbolic
from jaxsample._src.backend.meshes import varying_like
from jaxsample._src.backend.uint32_ops import as_word, mulhi
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, Words, derive_seed, random_words
from jaxsample._src.numerics.uint64 import Wide

_MAX_FISHER_YATES_SIZE = 64
# After r pairs of rounds on a grid of side s, the joint distribution of two items differs from
# uniform by about s**(2 - r). So smaller grids need more rounds.
_MIN_ROUND_PAIRS = 4
_EXTRA_ROUND_PAIRS = {2**18: 1, 2**13: 3}  # a size gets the extra pairs of every limit it is within

T = TypeVar("T")
Cell = tuple[Array, Array]  # a row and a column of the grid


def shuffle_static(seed: Seed, size: int, positions: Array) -> Array:
    """`shuffle` for a static size, unrolled so that all its steps fuse into one kernel."""
    if is_symbolic(size):
        return shuffle_int32(seed, size, positions)
    place = as_word(positions)
    if size <= _MAX_FISHER_YATES_SIZE:
        partners = materialize(_swap_partner(seed, size, counters((size,))))
        for step in range(1, size):
            place = _follow_swap(place, np.uint32(step), partners[step])
    else:
        grid = _Grid.of(uint64.from_word(size))
        pairs = counters((_count_round_pairs(size),))
        cell = uint64.split_bits(uint64.from_word(place), grid.bits)
        for keys in materialize(jnp.stack(grid.round_keys(seed, pairs), axis=-1)):
            cell = grid.rotate(cell, keys)
        place = uint64.join_bits(*cell, grid.bits).low
    return materialize(place.astype(np.int32))


def shuffle_int32(seed: Seed, size: ArrayLike, positions: Array) -> Array:
    """`shuffle` for a size and positions that fit int32."""
    return shuffle(seed, uint64.from_word(size), uint64.from_word(positions)).low.astype(np.int32)


def shuffle(seed: Seed, size: Wide, position: Wide) -> Wide:
    """Return where a shuffle of `size` items sends each position.

    All three arguments broadcast, and the size may be traced.
    """
    capped_size, grid = uint64.saturate(size), _Grid.of(size)
    is_small = capped_size <= _MAX_FISHER_YATES_SIZE

    def swap(step: Array, place: Array) -> Array:
        return _follow_swap(place, step, _swap_partner(seed, capped_size, step))

    def rotate(pair: Array, cell: Cell) -> Cell:
        return grid.rotate(cell, grid.round_keys(seed, pair))

    # Each element needs only one of the two methods, and takes zero steps of the other.
    high, low = (
        varying_like(part, seed, size) for part in jnp.broadcast_arrays(*position, *seed, *size)[:2]
    )
    low = _repeat_elementwise(jnp.where(is_small, capped_size, 0), swap, low)
    pairs = jnp.where(is_small, 0, _count_round_pairs(capped_size))
    cell = _repeat_elementwise(pairs, rotate, uint64.split_bits(Wide(high, low), grid.bits))
    return uint64.join_bits(*cell, grid.bits)


def cycled_shuffle(seed: Seed, size: Wide, count: Wide, tag: ArrayLike = 0) -> Wide:
    """Return item number `count` of an endless sequence of shuffles of `range(size)`.

    Each cycle of `size` items is a fresh shuffle, and each `tag` has its own sequence.
    """
    cycle, position = uint64.divide(count, size)
    return shuffle(cycle_seed(seed, cycle, tag), size, position)


def cycle_seed(seed: Seed, cycle: Wide, tag: ArrayLike = 0) -> Seed:
    """The seed of the shuffle that `cycled_shuffle` uses for this cycle."""
    return derive_seed(seed, Purpose.CYCLE, *cycle, tag)


@overload
def _count_round_pairs(size: int) -> int: ...
@overload
def _count_round_pairs(size: Array) -> Array: ...
def _count_round_pairs(size: int | Array) -> int | Array:
    return _MIN_ROUND_PAIRS + sum(
        more * (size <= limit) for limit, more in _EXTRA_ROUND_PAIRS.items()
    )


def _repeat_elementwise(counts: Array, body: Callable[[Array, T], T], state: T) -> T:
    """Apply `body(step, state)` to each element of `state` as many times as its count says."""

    def masked(step: Array, state: T) -> T:
        return jax.tree.map(functools.partial(jnp.where, step < counts), body(step, state), state)

    counts = as_word(counts)
    return lax.fori_loop(np.uint32(0), counts.max(initial=0), masked, state)


def _swap_partner(seed: Seed, size: ArrayLike, step: Array) -> Array:
    """The place, uniform from 0 to `step`, that this step of Fisher-Yates swaps with `step`."""
    return mulhi(random_words(seed, Purpose.SWAP, step, size)[0], step + 1)


def _follow_swap(place: Array, step: ArrayLike, partner: Array) -> Array:
    """Where the item at `place` is after places `step` and `partner` have been swapped."""
    return jnp.where(place == step, partner, jnp.where(place == partner, step, place))


class _Grid(NamedTuple):
    """The layout of `size` cells as full rows, followed by one shorter row that may be empty."""

    size: Wide
    bits: Array  # a full row has 2**bits cells
    full_rows: Array
    last_width: Array  # the number of cells in the shorter row

    @classmethod
    def of(cls, size: Wide) -> "_Grid":
        bits = uint64.bit_length(size) // 2
        return cls(size, bits, *uint64.split_bits(size, bits))

    def round_keys(self, seed: Seed, pair: Array) -> Words:
        """The four words that key this pair of rounds, two for each round's hash."""
        return random_words(seed, Purpose.ROTATE, pair, *self.size)

    def rotate(self, cell: Cell, keys: Words | Array) -> Cell:
        """Move a cell through one pair of rounds: along its row, and then along its new column."""
        row, column = cell
        width = jnp.where(row == self.full_rows, self.last_width, np.uint32(1) << self.bits)
        column = _rotate_index(column, _hash(row, keys[0], keys[1]), width)
        height = self.full_rows + (column < self.last_width)
        return _rotate_index(row, _hash(column, keys[2], keys[3]), height), column


def _hash(value: Array, multiplier: Array, offset: Array) -> Array:
    """A keyed hash. Its upper bits are well mixed, and they are what `_rotate_index` relies on."""
    mixed = value * (multiplier | 1) + offset
    return (mixed ^ (mixed >> 16)) * np.uint32(0x7FEB352D)


def _rotate_index(index: Array, word: Array, length: Array) -> Array:
    """Add an offset to `index`, modulo `length`. The offset is `word` scaled to `range(length)`."""
    total = index + mulhi(word, length)
    # If `total` is below `length`, the unsigned difference wraps round and is the larger one.
    return jnp.minimum(total, total - length)
