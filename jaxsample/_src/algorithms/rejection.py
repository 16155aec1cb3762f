"""Weighted draws without replacement, by rejecting the repeats among draws with replacement.

Items are drawn with replacement in rounds, and each item's first occurrence is kept, until there
are k distinct items. Each round leaves out the items that earlier rounds found. The result is
indices only, with no Gumbel scores.

A draw that is not a repeat is distributed as a draw from the items that remain, so the first
occurrences are successive draws without replacement.

A round takes O(n) time to set up, and makes O(k) draws. It either finds many new items, or removes
nearly all the mass that was left. So even weights need one round, a power law two to four, and
weights that fall through the whole range of float32 within k items a few dozen. Unlike Gumbel
top-k, the method needs no noise for each item and no sort.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import cheapest_pool_height, draw_by_pool_and_descent
from jaxsample._src.algorithms.tree_descent import FANOUT, build_tree
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import MAX_ITEMS, counters, gather_clipped
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum
from jaxsample._src.checks.faults import BAD_INDEX, Fault, fault_where
from jaxsample._src.numerics.float_bits import falling_negatives
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed
from jaxsample._src.numerics.rescaled_weights import Weights


class _Progress(NamedTuple):
    """The state of the loop over rounds."""

    distinct: Array  # how many distinct items have been drawn
    rounds: Array
    fault: Array  # the fault of the items that the last round drew from
    rest: Array  # the weights, with zero for each item that has been drawn
    found: Array  # [k], the distinct items in the order of their first draws, and then `BAD_INDEX`


def reject_repeats(seed: Seed, row_number: Array, row: Weights, k: int) -> tuple[Array, Array]:
    """Like `gumbel_top_k_indices`, for one row of weights. It does not take logits."""
    state = _draw_in_rounds(seed, row_number, row, k)
    # After the first round, a fault can only mean that no item was left.
    too_few = fault_where(state.distinct < k, Fault.TOO_FEW)
    return state.found, jnp.where(state.distinct == 0, state.fault, too_few)


def _draw_in_rounds(seed: Seed, row_number: Array, row: Weights, k: int) -> _Progress:
    """Draw until k distinct items are found, or the rest have a fault."""
    # A round is long enough that one usually finds k distinct items, and is rounded up to a length
    # that vectorises.
    with_repeats = k * (tuning.REJECTION_MARGIN + tuning.REPEATS_PER_SHARE_DRAWN * k / row.size)
    draws_per_round = math.ceil(with_repeats / tuning.VECTOR_MULTIPLE) * tuning.VECTOR_MULTIPLE
    height = cheapest_pool_height(row, draws_per_round)

    def draw_round(state: _Progress) -> _Progress:
        tree = build_tree(Weights(state.rest))
        round_seed = derive_seed(seed, Purpose.ROUND, state.rounds)
        counter = counters((draws_per_round,)), row_number
        items = materialize(
            draw_by_pool_and_descent(tree, round_seed, counter, row=(), height=height)
        )
        # Each draw writes a mark over its item's weight, and the lowest mark, which is the earliest
        # draw's, remains. An array of its own for the marks would double the memory.
        marks = falling_negatives(draws_per_round)[::-1].astype(state.rest.dtype)
        marked = state.rest.at[items].min(marks, mode="drop", wrap_negative_indices=False)
        is_new = (gather_clipped(marked, items) == marks) & (items != BAD_INDEX)
        distinct_so_far = state.distinct + prefix_sum(is_new.astype(np.int32))
        # Repeats, and new items after the first k, are sent out of range and dropped.
        places = state.found.at[jnp.where(is_new, distinct_so_far - 1, k)]
        found = places.set(items, mode="drop", wrap_negative_indices=False)
        new_items = marked.at[jnp.where(is_new, items, BAD_INDEX)]
        rest = new_items.set(0, mode="drop", wrap_negative_indices=False)
        return _Progress(distinct_so_far[-1], state.rounds + 1, tree.faults(), rest, found)

    def needs_a_round(state: _Progress) -> Array:
        return (state.distinct < k) & (state.fault == 0)

    # The loop needs a copy of the row anyway, and whole blocks save the tree a second copy.
    weights = row.as_floats()
    weights = jnp.pad(weights, (0, min(-row.size % FANOUT, MAX_ITEMS - row.size)))
    start = _Progress(jnp.int32(0), jnp.uint32(0), jnp.int32(0), weights, jnp.full(k, BAD_INDEX))
    return lax.while_loop(
        needs_a_round, draw_round, tree_varying_like(start, seed, row_number, row)
    )
