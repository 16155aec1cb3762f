"""A random bijection of range(n) that is evaluated one position at a time, in O(1).

Up to 64 items it is a Fisher-Yates shuffle, which each position follows through the swaps.
Larger ranges are laid out in a near-square grid with a short last row. Rounds then rotate each
row, and each column, by a keyed hash of its number: a Feistel network that covers exactly n
cells, and so needs no cycle walking. Rows of even length make odd and even orders equally likely.

Every constant here is part of the stable streams, which golden vectors pin.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _wide
from jaxsample._bits import Purpose, Seed
from jaxsample._checks import BAD_INDEX, Fault, enforce, flag, worst
from jaxsample._inputs import (
    AnyArray,
    in_range,
    locate_index,
    read_count,
    read_data,
    read_indices,
)
from jaxsample._mulhi import mulhi
from jaxsample._schedule import settle
from jaxsample._wide import Wide

_SWAP_UP_TO = 64
# After r pairs of rounds on a grid of side s, a pair of items is off uniform by about s**(2 - r).
_PAIRS_A_PASS = 4
_TWO_PASSES_UP_TO = 2**18


def permutation(key: Array, x: Any, axis: int = 0) -> Array:
    """Shuffle `range(x)`, or the array `x` along `axis`, in O(n) and with no sort.

    Up to 20 items every order is equally likely; past that there are more orders than keys.
    The result is the same in every release, on every device and JAX version.

    Examples:
        >>> js.permutation(jax.random.key(0), 5).sort()
        Array([0, 1, 2, 3, 4], dtype=int32)
    """
    items, size, axis = read_population(x, "x", axis)
    return take(items, first(key, size, (size,)), axis)


def permuted(key: Array, n: int, positions: Any, *, check: bool = True) -> Array:
    """`permutation(key, n)[positions]`, in O(1) a position, for n up to 2**31 - 1.

    A position outside `range(n)` raises, or with `check=False` gives `iinfo(int32).max`.

    Examples:
        >>> key = jax.random.key(0)
        >>> bool(js.permuted(key, 1000, 7) == js.permutation(key, 1000)[7])
        True
    """
    size = read_count(n, "n")
    indices, fault = _permuted(key, size, read_indices(positions, "positions"))
    return enforce(indices, fault, check, lambda _: locate_index(positions, size))


def read_population(value: Any, name: str, axis: int) -> tuple[AnyArray | None, int, int]:
    """A count or an array: the items if there are any, how many, and their axis."""
    items = None if isinstance(value, int) else read_data(value, name)
    if items is None or items.ndim == 0:
        return None, read_count(value, name), 0
    axis = np.lib.array_utils.normalize_axis_index(axis, items.ndim)
    return items, read_count(items.shape[axis], f"the length of {name}"), axis


def take(items: AnyArray | None, indices: Array, axis: int) -> Array:
    return indices if items is None else jnp.take(items, indices, axis)


@jax.jit(static_argnames=("size", "shape"))
def first(key: Array, size: int, shape: tuple[int, ...]) -> Array:
    """The start of the permutation, laid out in `shape`."""
    return _shuffle_narrow(key, size, _bits.counters(shape))


@jax.jit(static_argnames="size")
def _permuted(key: Array, size: int, positions: Array) -> tuple[Array, Array]:
    inside = in_range(positions, size)
    indices = jnp.where(inside, _shuffle_narrow(key, size, positions), BAD_INDEX)
    return indices, worst(flag(~inside, Fault.INDEX_RANGE))


def _shuffle_narrow(key: Array, size: int, positions: Array) -> Array:
    return settle(shuffle(_bits.seed_of(key), size, _wide.widen(positions)).low.astype(np.int32))


def shuffle(seed: Seed, size: int | Wide, position: Wide) -> Wide:
    """Where one shuffle of `size` items sends each position. A `Wide` size may be traced."""
    if isinstance(size, int):
        if size <= _SWAP_UP_TO:
            return _wide.widen(_follow_swaps(seed, size, position.low))
        return _rotate(seed, _wide.widen(size), position, 1 + (size <= _TWO_PASSES_UP_TO))
    capped = jnp.where(size.high > 0, np.uint32(2**32 - 1), size.low)
    small = capped <= _SWAP_UP_TO
    swapped = _follow_swaps(seed, jnp.where(small, capped, 0), position.low)
    passes = jnp.where(small, 0, 1 + (capped <= _TWO_PASSES_UP_TO))
    return _rotate(seed, size, Wide(position.high, swapped), passes)


def _follow_swaps(seed: Seed, size: int | Array, position: Array) -> Array:
    steps = _bits.counters((size if isinstance(size, int) else _SWAP_UP_TO,))
    partners = settle(mulhi(_bits.words(seed, Purpose.SWAP, steps, size)[0], steps + 1))

    def swap(step: Any, place: Array) -> Array:
        step, partner = _bits.as_word(step), partners[step]
        return jnp.where(place == step, partner, jnp.where(place == partner, step, place))

    return _repeat(size, swap, position + 0 * seed.first)


def _rotate(seed: Seed, size: Wide, position: Wide, passes: int | Array) -> Wide:
    bits = _wide.bit_length(size) // 2
    width = np.uint32(1) << bits
    full_rows, last_width = _wide.split_bits(size, bits)
    pairs = _bits.counters((2, _PAIRS_A_PASS))
    round_keys = settle(jnp.stack(_bits.words(seed, Purpose.ROTATE, pairs, *size), axis=-1))

    def one_pass(number: Any, cell: tuple[Array, Array]) -> tuple[Array, Array]:
        row, column = cell
        for keys in round_keys[number]:
            row_length = jnp.where(row == full_rows, last_width, width)
            column = _add_modulo(column, _hash(row, keys[0], keys[1]), row_length)
            column_length = full_rows + (column < last_width)
            row = _add_modulo(row, _hash(column, keys[2], keys[3]), column_length)
        return row, column

    row, column = (part + 0 * round_keys[0, 0, 0] for part in _wide.split_bits(position, bits))
    return _wide.join_bits(*_repeat(passes, one_pass, (row, column)), bits)


def _repeat(count: int | Array, body: Any, state: Any) -> Any:
    if not isinstance(count, int):
        return lax.fori_loop(np.int32(0), count.astype(np.int32), body, state)
    for step in range(count):  # unrolled, so that all steps fuse into one kernel
        state = body(step, state)
    return state


def _hash(value: Array, multiplier: Array, offset: Array) -> Array:
    """A keyed hash whose upper bits are well mixed."""
    mixed = value * (multiplier | 1) + offset
    return (mixed ^ mixed >> 16) * np.uint32(0x7FEB352D)


def _add_modulo(value: Array, word: Array, length: Array) -> Array:
    total = value + mulhi(word, length)
    return jnp.minimum(total, total - length)  # the difference wraps round unless it is wanted
