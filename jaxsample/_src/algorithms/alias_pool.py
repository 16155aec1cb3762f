"""Draws in O(1): an alias method whose aliases come from one shared pool.

A row of n items gets 2n equal slots, and item i is owed `share = 2n * p_i` of them. Slot i keeps
item i with probability `share % 1`; every other outcome draws uniformly from a pool that holds
item i `floor(share)` times. Unlike Walker's table this needs no pairing of light and heavy items,
so it builds in parallel from integer prefix sums. The pool takes at least half of all draws, so
a relative error in the row's total moves no probability by more than twice as much.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.tree_descent import (
    FANOUT,
    WeightTree,
    build_tree,
    draw_below,
    draw_by_descent,
    tree_depth,
)
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.export import exportable, planned_size
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.backend.prefix_sums import expand_runs, prefix_sum
from jaxsample._src.checks.faults import BAD_INDEX, Report, report_worst
from jaxsample._src.numerics.philox import Purpose, Seed, Words, random_words
from jaxsample._src.numerics.variates import fraction_as_float, scale_fraction
from jaxsample._src.numerics.weights import Weights, is_valid_total

MAX_POOL_ITEMS = 2**29  # the pool's positions must fit in int32


@exportable
class AliasPool(NamedTuple):
    keep: Array  # [..., n]
    pool: Array  # [..., a little over 2n]
    pool_size: Array  # [...], and 0 for a bad row

    def draw(self, words: Words, row: tuple[Array, ...] = ()) -> Array:
        """One draw for each set of words. `row` indexes the batch axes, if there are any."""
        return draw_from_pool(
            words,
            self.keep.shape[-1],
            gather_clipped(self.pool_size, *row),
            lambda slot: (gather_clipped(self.keep, *row, slot), slot),
            lambda place: gather_clipped(self.pool, *row, place).astype(np.int32),
        )


def draw_by_pool_and_descent(
    tree: WeightTree,
    seed: Seed,
    counter: tuple[Array, Array],
    row: tuple[Array, ...],
    height: int,
) -> Array:
    """As `_tree.draw`, but an urn chooses among the nodes at `height`, unless that is the root."""
    if height == len(tree.levels):
        return draw_by_descent(tree, seed, counter, row)
    node = build_pool(tree.above(height)).draw(
        random_words(seed, Purpose.ALIAS_POOL, *counter), row
    )
    return draw_below(tree, seed, counter, row, materialize(node), height)


def cheapest_pool_height(weights: Weights, draws: int) -> int:
    """Where an urn that serves only `draws` draws, from all rows together, should stand."""
    depth, items = tree_depth(weights.size), planned_size(weights.values.shape)
    if draws < planned_size(weights.batch_shape):
        return depth  # whatever the costs, as `transition` may then read only the rows it needs

    def cost(height: int) -> float:
        """In descents of one level, as measured on a CPU."""
        if height == depth:
            return draws * depth
        building = tuning.POOL_FIXED_COST + tuning.POOL_COST_PER_ITEM * items / FANOUT**height
        return building + draws * (height + tuning.POOL_COST_PER_DRAW)

    fitting = [h for h in range(depth + 1) if weights.size <= MAX_POOL_ITEMS * FANOUT**h]
    return min(fitting, key=cost)


@compiled()
def pool_from_weights(weights: Weights) -> tuple[AliasPool, Report]:
    """An urn for each row, and a fault code."""
    tree = build_tree(weights)
    return build_pool(tree), report_worst(tree.faults())


@jax.jit
def build_pool(tree: WeightTree) -> AliasPool:
    weights = tree.weights
    mass = weights.mass(tree.row_max[..., None])
    keep, copies = split_shares(mass, tree.total[..., None], weights.size)
    pool, ends = jnp.vectorize(fill_pool, signature="(n)->(m),(n)")(copies)
    # A narrow pool stays in the cache for longer.
    return AliasPool(keep, pool.astype(np.uint16) if weights.size <= 2**16 else pool, ends[..., -1])


def split_shares(mass: Array, total: Array, size: Array | int) -> tuple[Array, Array]:
    """Each item's chance to keep its own slot, and its number of copies in the pool."""
    share = jnp.where(is_valid_total(total), mass * (jnp.asarray(2 * size, np.float32) / total), 0)
    share = materialize(share)  # both parts must come from the same rounding
    copies = jnp.floor(share)
    return share - copies, copies.astype(np.int32)


def fill_pool(copies: Array) -> tuple[Array, Array]:
    """Each index repeated `copies` times, and where each one's run ends."""
    (size,) = copies.shape
    if size > MAX_POOL_ITEMS:
        raise ValueError(f"a table holds at most {MAX_POOL_ITEMS} items, got {size}")
    ends = prefix_sum(copies)
    capacity = 2 * size + size // 2**15  # rounding can lift the shares by 2e-6 at most
    return expand_runs(ends, capacity), ends


def draw_from_pool(
    words: Words,
    size: Array | int,
    pool_size: Array,
    read_slot: Callable[[Array], tuple[Array, Array]],
    read_pool: Callable[[Array], Array],
) -> Array:
    """The map from words to items. `read_slot` gives a slot's chance and its item."""
    slot, high, low = scale_fraction(words[0], words[1], 2 * size)
    slot = slot.astype(np.int32)
    keep, item = read_slot(slot)
    place = scale_fraction(words[2], words[3], pool_size)[0].astype(np.int32)
    drawn = jnp.where((slot < size) & (fraction_as_float(high, low) < keep), item, read_pool(place))
    return jnp.where(pool_size > 0, drawn, BAD_INDEX)
