"""Weighted draws without replacement, by rejecting the repeats among draws with replacement.

Items are drawn with replacement, and each item's first occurrence is kept, until there are k
distinct items. The draws come in rounds, each of which leaves out the items that earlier rounds
found. The result is indices only, with no Gumbel scores.

A draw that is not a repeat is distributed as a draw from the items that remain, so the first
occurrences are successive draws without replacement.

A round takes O(n) time to set up, and ends once its repeats have wasted about as much time. It
either finds many new items, or removes nearly all the mass that was left. So even weights need one
round, a power law two or three, and weights that fall through the whole range of float32 within k
items a few dozen. Unlike Gumbel top-k, the method needs no noise for each item and no sort.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.alias_pool import cheapest_pool_height, pool_and_descent
from jaxsample._src.algorithms.tree_descent import FANOUT, build_tree
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.indexing import MAX_ITEMS, counters, read_element, write_element
from jaxsample._src.backend.meshes import is_multi_device, tree_varying_like
from jaxsample._src.checks.faults import BAD_INDEX, Fault, fault_where
from jaxsample._src.numerics.philox import Purpose, Seed, derive_seed
from jaxsample._src.numerics.rescaled_weights import Weights


class _Found(NamedTuple):
    """The distinct items that have been drawn so far."""

    distinct: Array  # how many there are
    items: Array  # [k + 1], in order; the slot after them may hold a repeat
    times_drawn: Array  # [n], counted only up to 2


class _Progress(NamedTuple):
    """The state of the loops. A round makes its draws in batches, so that it can stop early."""

    found: _Found
    batches: Array  # how many batches have been drawn, in all rounds
    rest: Array  # the weights that the last round drew from
    fault: Array  # the fault of those weights


def reject_repeats(seed: Seed, row_number: Array, row: Weights, k: int) -> tuple[Array, Array]:
    """Like `gumbel_top_k_indices`, for one row of weights. It does not take logits."""

    def draw_row(seed: Seed, row_number: Array, row: Weights) -> tuple[Array, Array]:
        state = _draw_in_rounds(seed, row_number, row, k)
        distinct, items, _ = state.found
        # After the first round, a fault can only mean that no item was left.
        fault = jnp.where(distinct == 0, state.fault, fault_where(distinct < k, Fault.TOO_FEW))
        return jnp.where(lax.iota(np.int32, k) < distinct, items[:k], BAD_INDEX), fault

    # A plain `vmap` turns each step of the scalar loop into several kernels, so the lanes run one
    # at a time. On a mesh that would copy every row to every device, which is worse.
    is_on_mesh = is_multi_device((seed, row))
    draw = draw_row if is_on_mesh else jax.custom_batching.sequential_vmap(draw_row)
    return draw(seed, row_number, row)


@default_promotion()
def _draw_in_rounds(seed: Seed, row_number: Array, row: Weights, k: int) -> _Progress:
    """Draw until k distinct items are found, or the rest have a fault."""
    vectors = math.ceil(k / (tuning.REJECTION_BATCHES * tuning.VECTOR_MULTIPLE))
    batch_size = vectors * tuning.VECTOR_MULTIPLE
    max_repeats = row.size // tuning.ITEMS_PER_TOLERATED_REPEAT
    height = cheapest_pool_height(row, k)

    def is_unfinished(found: _Found, fault: Array) -> Array:
        return (found.distinct < k) & (fault == 0)

    def draw_round(start: _Progress) -> _Progress:
        rest = start.rest.at[start.found.items].set(0, mode="drop", wrap_negative_indices=False)
        tree = build_tree(Weights(rest))
        draw, fault = pool_and_descent(tree, height), tree.faults()

        def needs_a_batch(carry: tuple[_Found, Array]) -> Array:
            found, batches = carry
            new_items = (found.distinct - start.found.distinct).astype(np.uint32)
            repeats = (batches - start.batches) * batch_size - new_items
            return is_unfinished(found, fault) & (repeats <= max_repeats)

        def draw_batch(carry: tuple[_Found, Array]) -> tuple[_Found, Array]:
            found, batches = carry
            batch_seed = derive_seed(seed, Purpose.BATCH, batches)
            items = materialize(draw(batch_seed, (counters((batch_size,)), row_number), ()))
            return lax.scan(_keep_if_new, found, items)[0], batches + 1

        found, batches = lax.while_loop(needs_a_batch, draw_batch, (start.found, start.batches))
        return _Progress(found, batches, rest, fault)

    # The loop needs a copy of the row anyway, and whole blocks save the tree a second copy.
    weights = jnp.pad(row.as_floats(), (0, min(-row.size % FANOUT, MAX_ITEMS - row.size)))
    nothing = _Found(jnp.int32(0), jnp.full(k + 1, BAD_INDEX), jnp.zeros(row.size, np.uint8))
    start = _Progress(nothing, jnp.uint32(0), weights, jnp.int32(0))
    start = tree_varying_like(start, seed, row_number, row)
    return lax.while_loop(lambda state: is_unfinished(state.found, state.fault), draw_round, start)


def _keep_if_new(found: _Found, item: Array) -> tuple[_Found, None]:
    """Write `item` into the next free slot, which stays free if the item is a repeat.

    Once k items have been found, every write goes to the spare slot after them.
    """
    distinct, items, times_drawn = found
    times = jnp.minimum(read_element(times_drawn, item) + 1, 2)
    times_drawn = write_element(times_drawn, item, times)
    is_new = read_element(times_drawn, item) == 1  # read again, as `read_element` explains
    return _Found(distinct + is_new, write_element(items, distinct, item), times_drawn), None
