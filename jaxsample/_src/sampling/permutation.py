"""`permutation` and `permuted`, which compute a random permutation whole or at chosen positions.

The shuffle itself is in `algorithms.feistel_shuffle`. This module reads the arguments, and chooses
whether the number of items is compiled into the program or passed to it as data.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from jaxsample._src.algorithms.feistel_shuffle import shuffle_int32, shuffle_static
from jaxsample._src.backend import tuning
from jaxsample._src.backend.compilation import compiled, is_tracing
from jaxsample._src.backend.indexing import counters, gather_clipped, in_range, take
from jaxsample._src.backend.jax_export import is_symbolic, planned_size
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import BAD_INDEX, Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arguments import read_count, read_flag, read_length
from jaxsample._src.inputs.arrays import (
    locate_index,
    read_array,
    read_data,
    read_indices,
    require_integer,
)
from jaxsample._src.numerics.philox import Purpose, derive_seed, seed_of
from jaxsample._src.types import AnyArray, ArrayInput


def permutation(key: Array, x: ArrayInput, axis: int = 0, independent: bool = False) -> Array:
    """Shuffle `range(x)`, or the array `x` along `axis`, in O(n) and with no sort.

    Up to 64 items, it is a Fisher-Yates shuffle. Above 20 items there are more orders than keys, so
    some orders never occur. The result is the same in every release, on every device and JAX
    version. With `independent`, each vector along `axis` gets a shuffle of its own.

    Examples:
        >>> js.permutation(jax.random.key(0), 5).sort()
        Array([0, 1, 2, 3, 4], dtype=int32)
    """
    items = None if is_symbolic(x) else read_array(x)
    if items is None or not items.ndim:
        normalize_axis_index(axis, 1)  # raises unless `axis` suits a vector
        size = read_length(x, "x")
        return permutation_prefix(key, size, (size,))
    axis = normalize_axis_index(axis, items.ndim)
    items, size = read_items(items, "x", axis)
    if read_flag(independent, "independent") and items.ndim > 1:
        return _shuffle_independently(key, items, axis)
    return take(items, permutation_prefix(key, size, (size,)), axis)


def permuted(key: Array, n: int | Array, positions: ArrayInput, *, check: Check = True) -> Array:
    """Return `permutation(key, n)[positions]`, in O(1) for each position, for n up to 2**31 - 1.

    `n` may be traced. A position outside `range(n)` raises, or with `check=False` gives
    `iinfo(int32).max`. Like `jax.random.fold_in`, it may be given the same key again.

    Examples:
        >>> key = jax.random.key(0)
        >>> bool(js.permuted(key, 1000, 7) == js.permutation(key, 1000)[7])
        True
    """
    positions_read = read_indices(positions, "positions")
    size = read_size(n, "n", positions_read.shape)
    outcome = _permuted(key, *split_size(size), positions_read)
    return enforce("permuted", outcome, check, lambda _: locate_index(positions, int(size)))


def read_items(items: AnyArray, name: str, axis: int) -> tuple[AnyArray, int]:
    """Return `items` in a dtype that JAX holds, and their number along `axis`."""
    size = read_length(items.shape[axis], f"the length of {name}")
    return read_data(items, name), size


def read_size(value: ArrayInput, name: str, shape: tuple[int, ...]) -> int | AnyArray:
    """Read the number of items from which draws of this `shape` will be made.

    An `int` result is meant to be compiled into the program. An array is meant to be passed as
    data, so that one program serves every size.
    """
    if is_symbolic(value):
        return jnp.asarray(value)
    if isinstance(value, jax.core.Tracer):
        require_integer(value, name)
        return value
    size = read_count(value, name)
    # A small eager call passes the size as data. Otherwise a loop that draws from a growing buffer
    # would compile again for each size.
    is_small_draw = planned_size(shape) <= tuning.MAX_POSITIONS_WITH_TRACED_SIZE
    return np.asarray(size, np.int32) if is_small_draw and not is_tracing() else size


def split_size(size: int | AnyArray) -> tuple[int | None, AnyArray | None]:
    """Return `(static_size, traced_size)` for a compiled function. One of the two is None."""
    return (size, None) if isinstance(size, int) else (None, size)


def size_faults(size: Array, needed: int) -> Array:
    """Return a fault code if a traced `size` is below `needed` or does not fit int32, or else 0."""
    fits = (size.astype(np.int32) == size) & (size.astype(np.int32) >= needed)
    return fault_where(~fits, Fault.COUNT_RANGE)


@compiled("size", "shape")
def permutation_prefix(key: Array, size: int, shape: tuple[int, ...]) -> Array:
    """Return the first `prod(shape)` entries of `permutation(key, size)`, reshaped to `shape`."""
    return shuffle_static(seed_of(key), size, counters(shape))


@compiled("shape")
def prefix_for_traced_size(key: Array, size: Array, shape: tuple[int, ...]) -> tuple[Array, Report]:
    """Like `permutation_prefix`, with a report of whether `size` is out of range for the draw."""
    faults = size_faults(size, math.prod(shape))
    indices = shuffle_int32(seed_of(key), size, counters(shape))
    return jnp.where(faults == 0, indices, BAD_INDEX), report_worst(faults)


@compiled("axis")
def _shuffle_independently(key: Array, items: Array, axis: int) -> Array:
    def shuffle_row(row_number: Array, row: Array) -> Array:
        seed = derive_seed(seed_of(key), Purpose.ROW, row_number)
        return gather_clipped(row, shuffle_static(seed, row.size, counters(row.shape)))

    rows = jnp.moveaxis(items, axis, -1)
    shuffled = map_rows(shuffle_row, rows.shape[:-1], rows) if rows.shape[-1] != 0 else rows
    return jnp.moveaxis(shuffled, -1, axis)


@compiled("static_size")
def _permuted(
    unspent_key: Array, static_size: int | None, size: Array, positions: Array
) -> tuple[Array, Report]:
    """Shuffle `positions`, using `size` only if `static_size` is None.

    `compiled` marks an argument called `key` as used, for JAX's key-reuse checker. This key has
    another name because `permuted` may be given the same key again.
    """
    seed = seed_of(unspent_key)
    if static_size is None:
        faults = size_faults(size, needed=0)
        is_in_range = in_range(positions, size.astype(np.int32)) & (faults == 0)
        indices = shuffle_int32(seed, size, positions)
    else:
        faults, is_in_range = jnp.int32(0), in_range(positions, static_size)
        indices = shuffle_static(seed, static_size, positions)
    indices = jnp.where(is_in_range, indices, BAD_INDEX)
    return indices, report_worst(fault_where(~is_in_range, Fault.INDEX_RANGE), faults)
