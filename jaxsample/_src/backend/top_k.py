"""The indices of the k largest scores in a row, in order, mostly without sorting the whole row.

For a small k, a CPU uses `lax.top_k`, which keeps a heap of k scores, or compares all pairs in many
short rows. For a large k in a long row, it estimates a threshold from a sample of the scores, and
sorts only the scores that pass it. On a mesh of several devices, blocks are ranked by their maxima,
and only the best k blocks are sorted. A single accelerator uses `lax.top_k`. With a tie breaker, a
CPU uses two heaps unless k is large, and a mesh or an accelerator sorts the whole row.

Every schedule is exact, and gives ties to the lower index. The threshold affects only the speed:
if too few or too many scores pass it, the whole row is sorted.

For n scores, the threshold costs O(n) and a sort of somewhat more than k scores. Blocks cost O(n)
and two sorts of about sqrt(n * k) scores. Comparing all pairs costs O(n^2), but it vectorises.

`keys` come from `sort_keys`. They are uint32, with shape `[1 + tie breakers, n]` for one row, and a
smaller key means a larger score.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.backend.jax_export import planned_size
from jaxsample._src.backend.meshes import is_multi_device
from jaxsample._src.backend.prefix_sums import expand_runs, prefix_sum
from jaxsample._src.backend.sorting import argsort_descending, argsort_keys, sort_keys
from jaxsample._src.backend.uint32_ops import mulhi

_GOLDEN_RATIO_STEP = np.uint32(0x9E3779B9)  # 2**32 divided by the golden ratio


@jax.jit(static_argnames="k")
def top_k(scores: Array, k: int, *tie_breakers: Array) -> Array:
    """Return the first k indices of `argsort_descending(scores, *tie_breakers)`."""
    if is_multi_device(scores):
        if tie_breakers or scores.size < tuning.MIN_BLOCKED_ITEMS_PER_RESULT * k:
            return argsort_descending(scores, *tie_breakers)[:k]
        return _top_k_by_blocks(k, scores)

    def xla_top_k(*scores: Array) -> Array:
        return argsort_descending(*scores)[:k] if tie_breakers else lax.top_k(scores[0], k)[1]

    max_heap = min(
        tuning.MAX_TIE_BREAKING_HEAP, scores.size // tuning.MIN_FILTERED_ITEMS_PER_RESULT
    )
    if len(tie_breakers) == 1 and k <= max_heap:
        by_two_heaps = functools.partial(_top_k_by_two_heaps, k)
        return device_schedules.TOP_K_WITH_TIES.run(
            scores, *tie_breakers, two_heaps=by_two_heaps, xla_top_k=xla_top_k
        )
    is_long = scores.size >= tuning.MIN_ITEMS_PER_HEAP_SLOT * k
    if not tie_breakers and (k < tuning.TINY_HEAP or (k <= tuning.SMALL_HEAP and is_long)):
        return _top_k_by_heap(k, scores)
    by_sorting = functools.partial(_top_k_by_sorting, k)
    return device_schedules.TOP_K_OF_MANY.run(
        scores, *tie_breakers, filter_and_sort=by_sorting, xla_top_k=xla_top_k
    )


def _top_k_by_heap(k: int, scores: Array) -> Array:
    return device_schedules.TOP_K_OF_FEW.batched(
        row_by_row=functools.partial(_top_k_of_each_row, k),
        xla_top_k=lambda scores: lax.top_k(scores, k)[1],
    )(scores)


def _top_k_by_two_heaps(k: int, scores: Array, tie_breakers: Array) -> Array:
    """Find the k-th score, then the best of the scores that tie with it, and sort those k.

    That compiles far quicker than a radix sort. The tie breakers must be finite.
    """
    by_heap = functools.partial(_top_k_by_heap, k)
    (keys,) = sort_keys(scores)
    # A maximum is used because XLA turns a `top_k` whose result is sliced into a full sort.
    last_key = gather_clipped(keys, by_heap(scores)).max(initial=0)
    if_tied = jnp.where(keys == last_key, tie_breakers, -np.inf)
    best = by_heap(jnp.where(keys < last_key, np.inf, if_tied))
    keys_of_best = sort_keys(gather_clipped(scores, best), gather_clipped(tie_breakers, best))
    return lax.sort((*keys_of_best, best), num_keys=3)[-1]


def _top_k_by_blocks(k: int, scores: Array) -> Array:
    """Sort the blocks' maxima, and then the scores of the best k blocks, which hold the top k."""
    width = math.isqrt(scores.size // k)  # which makes the two sorts about equally long
    padded = jnp.pad(scores, (0, -scores.size % width), constant_values=-np.inf)
    # The best blocks are put back in index order, so that ties still go to the lower index.
    blocks = argsort_descending(padded.reshape(-1, width).max(axis=1))[:k].sort()
    items = (blocks[:, None] * width + lax.iota(np.int32, width)).ravel()
    return gather_clipped(items, argsort_descending(gather_clipped(padded, items))[:k])


def _top_k_of_each_row(k: int, scores: Array) -> Array:
    """The CPU's schedule for a small k. Any leading axes of `scores` come from `vmap`."""
    # With more than two axes, `lax.top_k` would sort whole rows.
    rows = scores.reshape(math.prod(scores.shape[:-1]), scores.shape[-1])
    length, row_count = rows.shape[1], planned_size(scores.shape[:-1])
    # Comparing pairs vectorises across the rows, so it suits a batch no wider than it is tall.
    are_many_and_short = 0 < length <= tuning.MAX_ALL_PAIRS_LENGTH and row_count >= length
    best = _top_k_by_comparing_pairs(k, rows) if are_many_and_short else lax.top_k(rows, k)[1]
    return best.reshape(*scores.shape[:-1], k)


def _top_k_by_comparing_pairs(k: int, rows: Array) -> Array:
    """Rank each score by counting the scores that come before it, in many short rows at once."""
    # These keys are `[n, rows]`, because the last axis is the one that vectorises.
    keys = materialize(sort_keys(rows)[0].T)
    items = possible_ranks = lax.iota(np.uint32, len(keys))[:, None]
    # Mask i marks the items that item i comes before. Adding 1 to the keys of the later items turns
    # `<` into `<=` for them, so ties go to the lower index. Only a NaN's key could overflow.
    is_ahead = (key < keys + (items > i) for i, key in enumerate(keys))
    ranks = materialize(jnp.asarray(sum(mask.astype(np.uint32) for mask in is_ahead)))
    # Item i adds its index to the slot for its rank, and zero to the other slots.
    slots = (jnp.where(rank == possible_ranks[:k], np.int32(i), 0) for i, rank in enumerate(ranks))
    return materialize(jnp.asarray(sum(slots))).T


def _top_k_by_sorting(k: int, *scores: Array) -> Array:
    """The CPU's schedule for a large k, with or without tie breakers."""
    keys = sort_keys(*scores)
    if keys.shape[1] >= max(tuning.MIN_FILTERED_ITEMS_PER_RESULT * k, tuning.MIN_FILTERED_LENGTH):
        # Lanes run one at a time. Under a plain `vmap`, the fallback's full sort would always run.
        return jax.custom_batching.sequential_vmap(functools.partial(_filter_and_sort, k))(keys)
    return argsort_keys(keys)[:k]


def _filter_and_sort(k: int, keys: Array) -> Array:
    """Return `argsort_keys(keys)[:k]`, usually by sorting only the keys up to a threshold.

    The threshold is estimated from a sample of the keys, the probes. If fewer than k keys pass it,
    or more than there is room for, all the keys are sorted.
    """
    size = keys.shape[1]
    probes = min(size // tuning.MIN_ITEMS_PER_PROBE, tuning.MAX_THRESHOLD_PROBES)
    # Steps of the golden ratio spread the probes evenly over the row, without a fixed stride.
    fractions = lax.iota(np.uint32, probes) * _GOLDEN_RATIO_STEP
    probed = gather_clipped(keys[0], mulhi(fractions, size).astype(np.int32))
    # This many probes are expected among the top k. The threshold is the probe that ranks a margin
    # later, so that at least k keys nearly always pass.
    expected = k / size * probes
    margin = tuning.THRESHOLD_DEVIATIONS * math.sqrt(expected) + tuning.THRESHOLD_SPARE_PROBES
    # `lax.top_k` is quick only on floats, so it gets each key's high 24 bits, which a float32 holds
    # exactly. They are negated to find the smallest. The low 8 bits are then rounded up.
    negated = -(probed >> 8).astype(np.float32)
    high_bits = -lax.top_k(negated, math.ceil(expected + margin))[0].min()
    threshold = (high_bits.astype(np.uint32) << 8) | 255
    room_in_probes = expected + tuning.CAPACITY_MARGINS * margin + tuning.CAPACITY_SPARE_PROBES
    capacity = math.ceil(room_in_probes * size / probes)
    kept, count = _true_indices(keys[0] <= threshold, capacity)

    def sort_kept() -> Array:
        # The unused slots get the largest key, so they sort last.
        filled = lax.iota(np.int32, capacity) < count
        return gather_clipped(
            kept, argsort_keys(jnp.where(filled, keys[:, kept], np.uint32(2**32 - 1)))[:k]
        )

    fits = (count >= k) & (count <= capacity)
    return lax.cond(fits, sort_kept, lambda: argsort_keys(keys)[:k])


def _true_indices(mask: Array, capacity: int) -> tuple[Array, Array]:
    """Return the first `capacity` indices at which `mask` is True, and the total number of Trues.

    If there are fewer Trues than `capacity`, the remaining slots hold arbitrary values. The mask is
    packed into 32-bit words, so that the prefix sum is 32 times shorter than the mask.
    """
    words = jnp.pad(materialize(mask), (0, -mask.size % 32))
    # Pack 8 bits into each byte, and then 4 bytes into each word, lowest first.
    for count, bits in (8, 1), (4, 8):
        columns = words.reshape(-1, count).astype(np.uint32)
        words = materialize(jnp.asarray(sum(columns[:, i] << (i * bits) for i in range(count))))
    counts = lax.population_count(words).astype(np.int32)
    ends = prefix_sum(counts)
    # For each slot, find the word that holds its True, and how many set bits of it come earlier.
    word_indices = expand_runs(ends, capacity)
    word = gather_clipped(words, word_indices)
    earlier = lax.iota(np.int32, capacity) - gather_clipped(ends - counts, word_indices)
    # A binary search finds the highest bit that has at most `earlier` set bits below it.
    bit = jnp.uint32(0)
    for width in 16, 8, 4, 2, 1:
        below = lax.population_count(word << (32 - (bit + width))).astype(np.int32)
        bit = jnp.where(below <= earlier, bit + width, bit)
    return materialize(32 * word_indices + bit.astype(np.int32)), ends[-1]
