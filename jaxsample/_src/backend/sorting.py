"""A stable argsort of float32 scores, which avoids XLA's slow sort on a CPU.

Each score is mapped to a uint32 sort key, so that ascending keys mean descending scores. On a CPU,
the keys are ordered by a least-significant-digit radix sort, which is one counting sort for each
digit. Short rows, sharded rows and other devices use XLA's comparison sort.

The order is exact, because a key keeps all the bits of its score (so +0 comes before -0). Both
sorts are stable, so equal keys stay in index order, and every device gives the same result.

The radix sort takes O(n) time for n scores. For each vector of scores it makes four passes with
8-bit digits, or two with 16-bit digits in a long row. The comparison sort takes O(n log n).
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped, read_element, write_element
from jaxsample._src.backend.jax_export import planned_size
from jaxsample._src.backend.meshes import is_multi_device, varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum

# Shorter rows have 8-bit digits, and are sorted together in groups of at most this many items.
# Longer rows have 16-bit digits, and are sorted alone. Either way, a row's number within its group
# and a digit fit in 16 bits together.
_GROUP_ITEMS = 2**15


@jax.jit
def argsort_descending(*scores: Array) -> Array:
    """Return the indices that sort the first float32 vector, largest first.

    Each later vector breaks the ties that those before it leave, and then the lower index wins.
    """
    return argsort_keys(sort_keys(*scores))


def argsort_keys(keys: Array) -> Array:
    """Return the stable ascending order of the columns of `keys`, a result of `sort_keys`."""
    # When the rows of a `vmap` are sharded, the compiler splits only a plain `lax.sort` between the
    # devices. For the radix sort it would gather all the rows.
    if keys.shape[1] < tuning.MIN_RADIX_SORT_LENGTH or is_multi_device(keys):
        return _comparison_sort(keys)
    sort = device_schedules.SORT.batched(
        radix_sort=_radix_sort_rows, comparison_sort=_comparison_sort
    )
    return sort(keys)


def sort_keys(*scores: Array) -> Array:
    """Return uint32 keys that rise as the scores fall, with the score vectors stacked on axis 0."""
    bits = lax.bitcast_convert_type(jnp.stack(scores), np.uint32)
    # A positive float's bits rise with its value, so all but the sign bit are flipped. A negative
    # float's bits already rise as it falls, and its sign bit puts it after every positive one.
    return jnp.where((bits >> 31) == 0, bits ^ np.uint32(2**31 - 1), bits)


def _comparison_sort(keys: Array) -> Array:
    parts = jnp.unstack(keys, axis=-2)
    indices = lax.broadcasted_iota(np.int32, parts[0].shape, keys.ndim - 2)
    return lax.sort((*parts, indices), num_keys=len(parts))[-1]


def _radix_sort_rows(keys: Array) -> Array:
    """Return the order of each row of `keys`, whose shape is `[*batch_shape, parts, size]`.

    A row has one part for each vector of scores. Short rows are sorted in groups, because starting
    the kernels for each row would take longer than sorting it.
    """
    *batch_shape, parts, length = keys.shape
    # Rows are padded once to a length that vectorises, which saves `materialize` two copies in each
    # pass. The padding has the largest key and the sort is stable, so the padding stays last.
    size = min(length + -length % tuning.VECTOR_MULTIPLE, MAX_ITEMS)
    row_count = math.prod(batch_shape)
    group_rows = max(min(_GROUP_ITEMS // size, planned_size(batch_shape)), 1)
    groups = (row_count + group_rows - 1) // group_rows
    padding = (0, groups * group_rows - row_count, 0), (0, 0, 0), (0, size - length, 0)
    rows = lax.pad(keys.reshape(row_count, parts, length), np.uint32(2**32 - 1), padding)
    orders = lax.map(_radix_sort_group, rows.reshape(groups, group_rows, parts, size))
    # Negative padding drops what was added. Unlike a slice, it accepts a symbolic count.
    trimming = (0, row_count - groups * group_rows, 0), (0, length - size, 0)
    orders = lax.pad(orders.reshape(-1, size), np.int32(0), trimming)
    return orders.reshape(*batch_shape, length)


def _radix_sort_group(keys: Array) -> Array:
    """Return the order of each row of `keys`, whose shape is `[rows, parts, size]`.

    The passes go from the lowest digit of the last part to the highest digit of the first. Each
    digit is prefixed with its row's number, so one counting sort serves all the rows and keeps them
    apart.
    """
    row_count, parts, size = keys.shape
    digit_bits = 16 if size >= _GROUP_ITEMS else 8
    rows = lax.iota(np.int32, row_count)[:, None]

    def sort_by_digit(order: Array, low_bit: Array) -> tuple[Array, None]:
        # `low_bit` counts through all the parts, 32 bits to each, starting from the last part.
        words = gather_clipped(keys, rows, parts - 1 - (low_bit >> 5), order)
        shifted = words >> (low_bit & 31).astype(np.uint32)
        digits = (shifted & (2**digit_bits - 1)).astype(np.int32)
        digits = materialize(((rows << digit_bits) | digits).astype(np.uint16)).ravel()
        order = _counting_sort(order.ravel(), digits, row_count << digit_bits)
        return order.reshape(row_count, size), None

    order = varying_like(lax.broadcasted_iota(np.int32, (row_count, size), 1), keys)
    return lax.scan(sort_by_digit, order, jnp.arange(0, 32 * parts, digit_bits, dtype=np.int32))[0]


def _counting_sort(order: Array, digits: Array, base: int) -> Array:
    """Return `order`, stably sorted by `digits`, which are all below `base`.

    Only the tally and the final scatter run as scalar loops.
    """

    def tally(counts: Array, digit: Array) -> tuple[Array, Array]:
        counts = write_element(counts, digit, read_element(counts, digit) + 1)
        return counts, read_element(counts, digit)

    zeros = varying_like(jnp.zeros(base, np.int32), digits)
    # An item's rank counts from 1 among the items with its digit. They all go after the items with
    # smaller digits, of which there are `prefix_sum(counts) - counts`.
    counts, ranks = lax.scan(tally, zeros, digits)
    destinations = materialize(
        gather_clipped(prefix_sum(counts) - counts - 1, digits.astype(np.int32)) + ranks
    )
    # Every element is overwritten, so `ranks` serves only as an array of the right shape and type.
    return ranks.at[destinations].set(
        order, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
