"""Weighted draws without replacement, by rejecting the repeats among draws with replacement.

Items are drawn with replacement in rounds, and each item's first occurrence is kept, until there
are k distinct items. Each round leaves out the items that earlier rounds found, so a few heavy
items cost only one more round. If the weights fall so steeply that several rounds are not enough,
Gumbel top-k draws the rest. The result is indices only, with no Gumbel scores.

A draw that is not a repeat is distributed as a draw from the items that remain, so the first
occurrences are successive draws without replacement. Whatever has been found so far, the rest of
the sample is a fresh sample from the other items, so changing method adds no bias.

A round takes O(n) time to set up, and makes O(k) draws. Unlike Gumbel top-k, it needs no noise for
each item and no sort.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import cheapest_pool_height, draw_by_pool_and_descent
from jaxsample._src.algorithms.gumbel_top_k import Ranking, top_k_by_log_score
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import counters, gather_clipped
from jaxsample._src.backend.meshes import varying_like
from jaxsample._src.backend.prefix_sums import prefix_sum
from jaxsample._src.backend.vmap_rules import in_any_lane
from jaxsample._src.checks.faults import BAD_INDEX, Fault, fault_where
from jaxsample._src.numerics.philox import Seed
from jaxsample._src.numerics.rescaled_weights import Weights

_NEVER_SEEN = np.uint32(2**32 - 1)


class _Progress(NamedTuple):
    """The state of the loop over rounds. Draws are numbered from 0, through all the rounds."""

    distinct: Array  # how many distinct items have been drawn
    draws_made: Array
    fault: Array  # the fault of the items that the last round drew from
    first_seen: Array  # [n], the number of the first draw of each item, or `_NEVER_SEEN`
    found: Array  # [k], the distinct items in the order of their first draws, and then `BAD_INDEX`


def reject_repeats(seed: Seed, row_number: Array, row: Weights, k: int) -> tuple[Array, Array]:
    """Draw k distinct indices from one row. The results are as for `gumbel_top_k_indices`.

    The row must have no residual, because draws with replacement ignore it.
    """
    state = _draw_in_rounds(seed, row_number, row, k)
    is_unfinished = (state.distinct < k) & (state.fault == 0)

    def finish_by_gumbel_top_k() -> Array:
        rest = row.only(state.first_seen == _NEVER_SEEN)
        top = top_k_by_log_score(
            seed, row_number, rest, rest.row_max(), k, Ranking.plan(row.size, k)
        )
        indices = jnp.where(top.scores > -np.inf, top.indices, BAD_INDEX)
        ranks = lax.iota(np.int32, k) - state.distinct
        return jnp.where(is_unfinished & (ranks >= 0), gather_clipped(indices, ranks), state.found)

    found = lax.cond(in_any_lane(is_unfinished), finish_by_gumbel_top_k, lambda: state.found)
    # After the first round, a fault can only mean that no item was left.
    too_few = fault_where(found[-1] == BAD_INDEX, Fault.TOO_FEW)
    return found, jnp.where(state.distinct == 0, state.fault, too_few)


def _draw_in_rounds(seed: Seed, row_number: Array, row: Weights, k: int) -> _Progress:
    """Draw until k distinct items are found, the row has a fault, or the rounds run out."""
    # A round is long enough that one usually finds k distinct items, and is rounded up to a length
    # that vectorises.
    with_repeats = k * (tuning.REJECTION_MARGIN + tuning.REPEATS_PER_SHARE_DRAWN * k / row.size)
    draws_per_round = math.ceil(with_repeats / tuning.VECTOR_MULTIPLE) * tuning.VECTOR_MULTIPLE
    rounds = min(tuning.MAX_REJECTION_ROUNDS, int(_NEVER_SEEN) // draws_per_round)
    height = cheapest_pool_height(row, draws_per_round)

    def draw_round(state: _Progress) -> _Progress:
        distinct, draws_made, _, first_seen, found = state
        rest = row.only(first_seen == _NEVER_SEEN)
        tree = build_tree(rest.with_values(materialize(rest.values)))
        fault = tree.faults()
        draw_numbers = draws_made + counters((draws_per_round,))
        items = materialize(
            draw_by_pool_and_descent(tree, seed, (draw_numbers, row_number), row=(), height=height)
        )
        first_seen = first_seen.at[items].min(
            draw_numbers, mode="drop", wrap_negative_indices=False
        )
        is_new = gather_clipped(first_seen, items) == draw_numbers
        distinct_so_far = distinct + prefix_sum(is_new.astype(np.int32))
        # Repeats, and new items after the first k, are sent out of range and dropped.
        places = found.at[jnp.where(is_new, distinct_so_far - 1, k)]
        found = places.set(items, mode="drop", wrap_negative_indices=False)
        return _Progress(
            distinct_so_far[-1], draws_made + draws_per_round, fault, first_seen, found
        )

    def needs_a_round(state: _Progress) -> Array:
        has_rounds_left = state.draws_made < np.uint32(rounds * draws_per_round)
        return (state.distinct < k) & (state.fault == 0) & has_rounds_left

    counts = jnp.int32(0), jnp.uint32(0), jnp.int32(0)
    start = *counts, jnp.full(row.size, _NEVER_SEEN), jnp.full(k, BAD_INDEX)
    state = _Progress(*(varying_like(part, seed, row_number, row) for part in start))
    return lax.while_loop(needs_a_round, draw_round, state)
