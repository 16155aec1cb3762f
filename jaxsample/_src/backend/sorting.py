"""A stable sort of scores, without XLA's slow one on a CPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import platforms, tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.export import planned_size
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.backend.meshes import is_multi_device, varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum

_GROUP = 2**15  # so that a row's number and a digit fit in 16 bits together


@jax.jit
def argsort_descending(*scores: Array) -> Array:
    """The stable order of float32 vectors, largest first; later vectors break ties."""
    return argsort_keys(sort_keys(*scores))


def argsort_keys(keys: Array) -> Array:
    """The stable order of the columns of `sort_keys`."""
    # Only a plain sort is split along sharded rows; the other forms would gather them.
    if keys.shape[1] < tuning.MIN_RADIX_SORT_LENGTH or is_multi_device(keys):
        return _comparison_sort(keys)
    return platforms.SORT.batched(radix_sort=_in_groups, comparison_sort=_comparison_sort)(keys)


def sort_keys(*scores: Array) -> Array:
    """For each vector, words that rise as its scores fall."""
    bits = lax.bitcast_convert_type(jnp.stack(scores), np.uint32)
    return jnp.where(bits >> 31 == 0, bits ^ np.uint32(2**31 - 1), bits)


def _comparison_sort(keys: Array) -> Array:
    parts = jnp.unstack(keys, axis=-2)
    indices = lax.broadcasted_iota(np.int32, parts[0].shape, keys.ndim - 2)
    return lax.sort((*parts, indices), num_keys=len(parts))[-1]


def _in_groups(keys: Array) -> Array:
    """Short rows are sorted many at a time, as starting their kernels would take longest."""
    *batch_shape, parts, size = keys.shape
    count = math.prod(batch_shape)
    group = max(min(_GROUP // size, planned_size(batch_shape)), 1)
    groups = (count + group - 1) // group
    padding = (0, groups * group - count, 0), (0, 0, 0), (0, 0, 0)
    rows = lax.pad(keys.reshape(count, parts, size), np.uint32(0), padding)
    orders = lax.map(_radix_sort, rows.reshape(groups, group, parts, size))
    # Negative padding drops the spare rows. Unlike a slice, it accepts a symbolic count.
    trimming = (0, count - groups * group, 0), (0, 0, 0)
    orders = lax.pad(orders.reshape(-1, size), np.int32(0), trimming)
    return orders.reshape(*batch_shape, size)


def _radix_sort(keys: Array) -> Array:
    """Least significant digit first, with each row's number above every digit."""
    count, parts, size = keys.shape
    bits, rows = 16 if size >= _GROUP else 8, lax.iota(np.int32, count)[:, None]

    def sort_by_digit(order: Array, start: Array) -> tuple[Array, None]:
        words = gather_clipped(keys, rows, parts - 1 - (start >> 5), order)
        digits = (words >> (start & 31).astype(np.uint32) & 2**bits - 1).astype(np.int32)
        digits = materialize((rows << bits | digits).astype(np.uint16)).ravel()
        return _counting_sort(order.ravel(), digits, count << bits).reshape(count, size), None

    order = varying_like(lax.broadcasted_iota(np.int32, (count, size), 1), keys)
    return lax.scan(sort_by_digit, order, jnp.arange(0, 32 * parts, bits, dtype=np.int32))[0]


def _counting_sort(order: Array, digits: Array, base: int) -> Array:
    """`order`, stably sorted by `digits`. Only the tally and the scatter are scalar loops."""

    def tally(counts: Array, digit: Array) -> tuple[Array, Array]:
        # Written first and read after, because the other way round would force a copy.
        counts = lax.dynamic_update_index_in_dim(
            counts, _get(counts, digit) + 1, digit, 0, allow_negative_indices=False
        )
        return counts, _get(counts, digit)

    zeros = varying_like(jnp.zeros(base, np.int32), digits)
    counts, arrivals = lax.scan(tally, zeros, digits)
    places = materialize(
        gather_clipped(prefix_sum(counts) - counts - 1, digits.astype(np.int32)) + arrivals
    )
    return arrivals.at[places].set(
        order, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )


def _get(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
