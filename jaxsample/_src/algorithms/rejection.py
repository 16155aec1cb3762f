"""Distinct indices by weight, where no scores are needed.

Skipping the repeats among draws with replacement leaves successive draws without replacement.
That needs no clock for each item and no sort, but suits only rows that few items do not dominate.
"""

import math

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


def reject_repeats_if_diffuse(
    seed: Seed, number: Array, tree: WeightTree, k: int
) -> tuple[Array, Array]:
    # No k items hold more than sqrt(k * sum(p**2)) of the mass.
    squares = sum_blocks(tree.weights.values, lambda x: (tree.rescale(x) / tree.total) ** 2)
    is_diffuse = (k * squares.sum() <= tuning.MAX_REPEAT_PROBABILITY**2) & (tree.faults() == 0)
    skipped = _reject_repeats(seed, number, tree, k, is_diffuse)

    def race() -> tuple[Array, Array]:
        raced, fault = gumbel_top_k_indices(seed, number, tree, k)
        return jnp.where(is_diffuse, skipped, raced), fault

    return lax.cond(in_any_lane(~is_diffuse), race, lambda: (skipped, tree.faults()))


def _reject_repeats(seed: Seed, number: Array, tree: WeightTree, k: int, is_wanted: Array) -> Array:
    size = tree.weights.size
    # Enough draws that one round usually finds k distinct items, in whole vectors.
    with_repeats = k * (tuning.REJECTION_MARGIN + tuning.REPEATS_PER_SHARE_DRAWN * k / size)
    at_once = math.ceil(with_repeats / tuning.VECTOR_MULTIPLE) * tuning.VECTOR_MULTIPLE
    height = cheapest_pool_height(tree.weights, at_once)

    def draw_more(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, done, first_seen, found = state
        turns = done + counters((at_once,))
        items = materialize(draw_by_pool_and_descent(tree, seed, (turns, number), (), height))
        first_seen = first_seen.at[items].min(turns, mode="drop", wrap_negative_indices=False)
        is_new = materialize(gather_clipped(first_seen, items) == turns)
        counts = count + prefix_sum(is_new.astype(np.int32))
        places = found.at[jnp.where(is_new, counts - 1, k)]
        found = places.set(items, mode="drop", wrap_negative_indices=False)
        return counts[-1], done + at_once, first_seen, found

    never = jnp.full(size, np.uint32(2**32 - 1))
    start = jnp.int32(0), jnp.uint32(0), never, jnp.zeros(k, np.int32)
    state = tuple(varying_like(part, seed, number, tree) for part in start)
    return lax.while_loop(lambda state: is_wanted & (state[0] < k), draw_more, state)[-1]
