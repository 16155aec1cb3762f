"""Weighted draws without replacement, by rejecting the repeats among draws with replacement.

Items are drawn with replacement in rounds, and each item's first occurrence is kept, until there
are k distinct items. That suits only a diffuse row, in which no k items hold most of the mass.
Other rows fall back on Gumbel top-k. The result is indices only, with no Gumbel scores.

A draw that is not a repeat is distributed as a draw from the items that remain, so the first
occurrences are successive draws without replacement. The weights alone choose the method, so the
choice adds no bias.

A diffuse row takes O(n) time to set up and O(k) draws on average. Unlike Gumbel top-k, it needs no
noise for each item and no sort.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import cheapest_pool_height, draw_by_pool_and_descent
from jaxsample._src.algorithms.gumbel_top_k import gumbel_top_k_indices
from jaxsample._src.algorithms.tree_descent import WeightTree, sum_blocks
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import counters, gather_clipped
from jaxsample._src.backend.meshes import varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum
from jaxsample._src.backend.vmap_rules import in_any_lane
from jaxsample._src.numerics.philox import Seed


class _Progress(NamedTuple):
    """The state of the loop over rounds. Draws are numbered from 0, through all the rounds."""

    distinct: Array  # how many distinct items have been drawn
    draws_made: Array
    first_seen: Array  # [n], the number of the first draw of each item, or 2**32 - 1 if none
    found: Array  # [k], the distinct items in the order of their first draws


def reject_repeats_if_diffuse(
    seed: Seed, row_number: Array, tree: WeightTree, k: int
) -> tuple[Array, Array]:
    """Draw k distinct indices from one row. The results are as for `gumbel_top_k_indices`."""
    # By the Cauchy-Schwarz inequality, no k items hold more than sqrt(k * sum(p**2)) of the mass.
    # That bounds the probability that a draw is a repeat.
    squares = sum_blocks(tree.weights.values, lambda x: (tree.rescale(x) / tree.total) ** 2)
    is_diffuse = (k * squares.sum() <= tuning.MAX_REPEAT_PROBABILITY**2) & (tree.faults() == 0)
    by_rejection = _reject_repeats(seed, row_number, tree, k, is_diffuse)

    def with_gumbel_top_k() -> tuple[Array, Array]:
        by_gumbel_top_k, fault = gumbel_top_k_indices(seed, row_number, tree, k)
        return jnp.where(is_diffuse, by_rejection, by_gumbel_top_k), fault

    return lax.cond(
        in_any_lane(~is_diffuse), with_gumbel_top_k, lambda: (by_rejection, tree.faults())
    )


def _reject_repeats(
    seed: Seed, row_number: Array, tree: WeightTree, k: int, is_wanted: Array
) -> Array:
    """Draw until k distinct items are found, and return them in order.

    If `is_wanted` is False, make no draws and return zeros, as the loop might otherwise never end.
    """
    size = tree.weights.size
    # A round is long enough that one usually finds k distinct items, and is rounded up to a length
    # that vectorises.
    with_repeats = k * (tuning.REJECTION_MARGIN + tuning.REPEATS_PER_SHARE_DRAWN * k / size)
    draws_per_round = math.ceil(with_repeats / tuning.VECTOR_MULTIPLE) * tuning.VECTOR_MULTIPLE
    height = cheapest_pool_height(tree.weights, draws_per_round)

    def draw_round(state: _Progress) -> _Progress:
        distinct, draws_made, first_seen, found = state
        draw_numbers = draws_made + counters((draws_per_round,))
        items = materialize(
            draw_by_pool_and_descent(tree, seed, (draw_numbers, row_number), row=(), height=height)
        )
        first_seen = first_seen.at[items].min(
            draw_numbers, mode="drop", wrap_negative_indices=False
        )
        is_new = materialize(gather_clipped(first_seen, items) == draw_numbers)
        distinct_so_far = distinct + prefix_sum(is_new.astype(np.int32))
        # Repeats, and new items after the first k, are sent out of range and dropped.
        places = found.at[jnp.where(is_new, distinct_so_far - 1, k)]
        found = places.set(items, mode="drop", wrap_negative_indices=False)
        return _Progress(distinct_so_far[-1], draws_made + draws_per_round, first_seen, found)

    never_seen = jnp.full(size, np.uint32(2**32 - 1))
    start = jnp.int32(0), jnp.uint32(0), never_seen, jnp.zeros(k, np.int32)
    state = _Progress(*(varying_like(part, seed, row_number, tree) for part in start))
    return lax.while_loop(lambda state: is_wanted & (state.distinct < k), draw_round, state).found
