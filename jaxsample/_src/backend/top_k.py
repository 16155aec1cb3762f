"""The largest k of a row of scores, in order, without sorting the whole row."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import platforms, tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.export import planned_size
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.backend.meshes import is_multi_device
from jaxsample._src.backend.prefix_sums import expand_runs, prefix_sum
from jaxsample._src.backend.sorting import argsort_descending, argsort_keys, sort_keys
from jaxsample._src.backend.word_ops import mulhi


@jax.jit(static_argnames="k")
def top_k(scores: Array, k: int, *tie_breakers: Array) -> Array:
    """The first k of `descending_order(scores, *tie_breakers)`."""
    if is_multi_device(scores):
        if tie_breakers or scores.size < tuning.MIN_BLOCKED_ITEMS_PER_RESULT * k:
            return argsort_descending(scores, *tie_breakers)[:k]
        return _from_best_blocks(k, scores)

    def plainly(*scores: Array) -> Array:
        return argsort_descending(*scores)[:k] if tie_breakers else lax.top_k(scores[0], k)[1]

    is_long = scores.size >= tuning.MIN_ITEMS_PER_HEAP_SLOT * k
    if not tie_breakers and (k < tuning.TINY_HEAP or (k <= tuning.SMALL_HEAP and is_long)):
        row_by_row = functools.partial(_few_of_each_row, k)
        return platforms.TOP_K_OF_FEW.batched(row_by_row=row_by_row, xla_top_k=plainly)(scores)
    by_sorting = functools.partial(_top_k_by_sorting, k)
    return platforms.TOP_K_OF_MANY.run(
        scores, *tie_breakers, filter_and_sort=by_sorting, xla_top_k=plainly
    )


def _from_best_blocks(k: int, scores: Array) -> Array:
    """Two short sorts, as the best k scores lie in the k blocks with the largest peaks."""
    width = math.isqrt(scores.size // k)
    padded = jnp.pad(scores, (0, -scores.size % width), constant_values=-np.inf)
    blocks = argsort_descending(padded.reshape(-1, width).max(axis=1))[:k].sort()
    items = (blocks[:, None] * width + lax.iota(np.int32, width)).ravel()
    return gather_clipped(items, argsort_descending(gather_clipped(padded, items))[:k])


def _few_of_each_row(k: int, scores: Array) -> Array:
    # With more than two axes, `lax.top_k` would sort whole rows.
    rows = scores.reshape(math.prod(scores.shape[:-1]), scores.shape[-1])
    is_short = (
        0 < rows.shape[1] <= min(tuning.MAX_ALL_PAIRS_LENGTH, planned_size(scores.shape[:-1]))
    )
    best = _by_comparing_pairs(k, rows) if is_short else lax.top_k(rows, k)[1]
    return best.reshape(*scores.shape[:-1], k)


def _by_comparing_pairs(k: int, rows: Array) -> Array:
    """Count the scores ahead of each, for many short rows side by side."""
    keys = materialize(sort_keys(rows)[0].T)
    numbers = lax.iota(np.uint32, len(keys))[:, None]
    is_ahead = (key < keys + (numbers > i) for i, key in enumerate(keys))  # ties go by place
    ranks = materialize(sum(mask.astype(np.uint32) for mask in is_ahead))
    places = (jnp.where(rank == numbers[:k], np.int32(i), 0) for i, rank in enumerate(ranks))
    return materialize(sum(places)).T


def _top_k_by_sorting(k: int, *scores: Array) -> Array:
    keys = sort_keys(*scores)
    if keys.shape[1] >= max(tuning.MIN_FILTERED_ITEMS_PER_RESULT * k, tuning.MIN_FILTERED_LENGTH):
        return jax.custom_batching.sequential_vmap(functools.partial(_first_before_cut, k))(keys)
    return argsort_keys(keys)[:k]


def _first_before_cut(k: int, keys: Array) -> Array:
    """Sort only what passes a cut that probes suggest, or everything if they misled."""
    size = keys.shape[1]
    probes = min(size // tuning.MIN_ITEMS_PER_PROBE, tuning.MAX_THRESHOLD_PROBES)
    golden_steps = lax.iota(np.uint32, probes) * np.uint32(0x9E3779B9)
    probed = gather_clipped(keys[0], mulhi(golden_steps, size).astype(np.int32))
    expected = k / size * probes
    margin = 3.5 * math.sqrt(expected) + 4
    rounded = -(probed >> 8).astype(np.float32)  # `lax.top_k` is quick only on floats
    cut = (-lax.top_k(rounded, math.ceil(expected + margin))[0].min()).astype(np.uint32) << 8 | 255
    capacity = math.ceil((expected + 2.2 * margin + 8) * size / probes)
    kept, count = _find(keys[0] <= cut, capacity)

    def sort_kept() -> Array:
        filled = lax.iota(np.int32, capacity) < count
        return gather_clipped(
            kept, argsort_keys(jnp.where(filled, keys[:, kept], np.uint32(2**32 - 1)))[:k]
        )

    fits = (count >= k) & (count <= capacity)
    return lax.cond(fits, sort_kept, lambda: argsort_keys(keys)[:k])


def _find(mask: Array, capacity: int) -> tuple[Array, Array]:
    """The first places at which `mask` holds, and how many there are. It is read 32 at a time."""
    words = jnp.pad(materialize(mask), (0, -mask.size % 32))
    for count, bits in (8, 1), (4, 8):
        columns = words.reshape(-1, count).astype(np.uint32)
        words = materialize(sum(columns[:, i] << i * bits for i in range(count)))
    counts = lax.population_count(words).astype(np.int32)
    ends = prefix_sum(counts)
    owners = expand_runs(ends, capacity)
    word, skipped = (
        gather_clipped(words, owners),
        lax.iota(np.int32, capacity) - gather_clipped(ends - counts, owners),
    )
    bit = jnp.uint32(0)
    for width in 16, 8, 4, 2, 1:
        below = lax.population_count(word << 32 - (bit + width)).astype(np.int32)
        bit = jnp.where(below <= skipped, bit + width, bit)
    return materialize(32 * owners + bit.astype(np.int32)), ends[-1]
