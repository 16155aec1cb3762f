"""A random bijection of range(n) that is evaluated one position at a time, in O(1).

Up to 64 items it is a Fisher-Yates shuffle, which each position follows through the swaps.
Larger ranges are laid out in a near-square grid with a short last row. Rounds then rotate each
row, and each column, by a keyed hash of its number: a Feistel network that covers exactly n
cells, and so needs no cycle walking. Rows of even length make odd and even orders equally likely.

Every constant here is part of the stable streams, which golden vectors pin.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.export import is_symbolic
from jaxsample._src.backend.indexing import counters
from jaxsample._src.backend.meshes import varying_like
from jaxsample._src.backend.word_ops import as_word, mulhi
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, Words, derive_seed, random_words
from jaxsample._src.numerics.uint64 import Wide

_SWAP_UP_TO = 64
# After r pairs of rounds on a grid of side s, a pair of items is off uniform by about s**(2 - r).
_PAIRS = 4
_MORE_PAIRS_UP_TO = {2**18: 1, 2**13: 3}

T = TypeVar("T")
Cell = tuple[Array, Array]


def shuffle_static(seed: Seed, size: int, positions: Array) -> Array:
    """`shuffle` for a static size, unrolled so that all its steps fuse into one kernel."""
    if is_symbolic(size):
        return shuffle_int32(seed, size, positions)
    place = as_word(positions)
    if size <= _SWAP_UP_TO:
        partners = materialize(_partner(seed, size, counters((size,))))
        for step in range(1, size):
            place = _swap(place, np.uint32(step), partners[step])
    else:
        grid = _Grid.of(uint64.from_word(size))
        pairs = counters((_count_pairs(size),))
        cell = uint64.split_bits(uint64.from_word(place), grid.bits)
        for keys in materialize(jnp.stack(grid.round_keys(seed, pairs), axis=-1)):
            cell = grid.rotate(cell, keys)
        place = uint64.join_bits(*cell, grid.bits).low
    return materialize(place.astype(np.int32))


def shuffle_int32(seed: Seed, size: ArrayLike, positions: Array) -> Array:
    """`shuffle` for a size and positions that fit int32."""
    return shuffle(seed, uint64.from_word(size), uint64.from_word(positions)).low.astype(np.int32)


def shuffle(seed: Seed, size: Wide, position: Wide) -> Wide:
    """Where a shuffle of `size` items sends each position. All three broadcast."""
    capped, grid = uint64.saturate(size), _Grid.of(size)
    small = capped <= _SWAP_UP_TO

    def swap(step: Array, place: Array) -> Array:
        return _swap(place, step, _partner(seed, capped, step))

    def rotate(pair: Array, cell: Cell) -> Cell:
        return grid.rotate(cell, grid.round_keys(seed, pair))

    high, low = (
        varying_like(part, seed, size) for part in jnp.broadcast_arrays(*position, *seed, *size)[:2]
    )
    low = _repeat(jnp.where(small, capped, 0), swap, low)
    pairs = jnp.where(small, 0, _count_pairs(capped))
    cell = _repeat(pairs, rotate, uint64.split_bits(Wide(high, low), grid.bits))
    return uint64.join_bits(*cell, grid.bits)


def cycled_shuffle(seed: Seed, size: Wide, count: Wide, tag: ArrayLike = 0) -> Wide:
    """Item number `count` of one shuffle after another. Each `tag` has its own sequence."""
    lap, position = uint64.divide(count, size)
    return shuffle(cycle_seed(seed, lap, tag), size, position)


def cycle_seed(seed: Seed, lap: Wide, tag: ArrayLike = 0) -> Seed:
    return derive_seed(seed, Purpose.CYCLE, *lap, tag)


def _count_pairs(size: Any) -> Any:
    return _PAIRS + sum(more * (size <= limit) for limit, more in _MORE_PAIRS_UP_TO.items())


def _repeat(counts: Array, body: Callable[[Array, T], T], state: T) -> T:
    """Apply `body` to each element as often as its count says."""

    def masked(step: Array, state: T) -> T:
        return jax.tree.map(functools.partial(jnp.where, step < counts), body(step, state), state)

    counts = as_word(counts)
    return lax.fori_loop(np.uint32(0), counts.max(initial=0), masked, state)


def _partner(seed: Seed, size: ArrayLike, step: Array) -> Array:
    return mulhi(random_words(seed, Purpose.SWAP, step, size)[0], step + 1)


def _swap(place: Array, step: ArrayLike, partner: Array) -> Array:
    return jnp.where(place == step, partner, jnp.where(place == partner, step, place))


class _Grid(NamedTuple):
    size: Wide
    bits: Array  # a full row has 2**bits cells
    full_rows: Array
    last_width: Array

    @classmethod
    def of(cls, size: Wide) -> "_Grid":
        bits = uint64.bit_length(size) // 2
        return cls(size, bits, *uint64.split_bits(size, bits))

    def round_keys(self, seed: Seed, pair: Array) -> Words:
        return random_words(seed, Purpose.ROTATE, pair, *self.size)

    def rotate(self, cell: Cell, keys: Words | Array) -> Cell:
        """One pair of rounds: along the rows, then along the columns."""
        row, column = cell
        width = jnp.where(row == self.full_rows, self.last_width, np.uint32(1) << self.bits)
        column = _add_modulo(column, _hash(row, keys[0], keys[1]), width)
        height = self.full_rows + (column < self.last_width)
        return _add_modulo(row, _hash(column, keys[2], keys[3]), height), column


def _hash(value: Array, multiplier: Array, offset: Array) -> Array:
    """A keyed hash whose upper bits are well mixed."""
    mixed = value * (multiplier | 1) + offset
    return (mixed ^ mixed >> 16) * np.uint32(0x7FEB352D)


def _add_modulo(value: Array, word: Array, length: Array) -> Array:
    total = value + mulhi(word, length)
    return jnp.minimum(total, total - length)  # the difference wraps round unless it is wanted
