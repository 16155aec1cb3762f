"""Draws with replacement, by an alias method whose aliases come from one shared pool.

A row of n items gets 2n equally likely slots, of which item i is owed `share = 2n * p_i`. A draw
picks a slot. If that is slot i, for i below n, the draw returns item i with probability
`share % 1`. In every other case it picks uniformly from a pool that holds `floor(share)` copies of
each item i.

The fractional and the whole part of a share together give item i exactly `share / 2n` of the draws.
The pool takes at least half of all draws, so a relative error in the row's total moves no
probability by more than twice as much.

Building takes O(n) time, and each draw takes O(1). Unlike Walker's alias table, the pool needs no
pairing of light and heavy items, so it is built in parallel from integer prefix sums.
"""

import functools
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
    draw_by_descent,
    draw_from_subtrees,
    tree_depth,
)
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.backend.jax_export import exportable, planned_size
from jaxsample._src.backend.prefix_sums import expand_runs, prefix_sum
from jaxsample._src.checks.faults import BAD_INDEX, Report, report_worst
from jaxsample._src.numerics.philox import Purpose, Seed, Words, random_words
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.numerics.variates import fraction_as_float, scale_fraction

MAX_POOL_ITEMS = 2**29  # the pool's positions must fit in int32


@exportable
class AliasPool(NamedTuple):
    """The tables from which each row of n items is drawn."""

    keep: Array  # [*batch, n], the probability that a slot returns its own item
    pool: Array  # [*batch, 2n or a little more], item indices and then padding
    pool_size: Array  # [*batch], the length of the pool without its padding; 0 for a bad row

    def draw(self, words: Words, row: tuple[Array, ...] = (), size: Array | None = None) -> Array:
        """Draw one item for each set of four random words.

        `row` indexes any batch axes. `size` must be what it was for `build_pool`.
        """
        return draw_from_pool(
            words,
            self.keep.shape[-1] if size is None else size,
            gather_clipped(self.pool_size, *row),
            lambda slot: (gather_clipped(self.keep, *row, slot), slot),
            lambda place: gather_clipped(self.pool, *row, place).astype(np.int32),
        )


Draw = Callable[[Seed, tuple[Array, Array], tuple[Array, ...]], Array]
"""Takes the arguments of `draw_by_descent` that follow the tree, and returns the items."""


def pool_and_descent(tree: WeightTree, height: int) -> Draw:
    """Build an alias pool of the nodes at `height`, for draws that descend from its choices.

    A higher pool is smaller and so cheaper to build, but leaves each draw further to descend. At
    height 0 the pool chooses the item itself, and at the root's height no pool is built.
    """
    if height == len(tree.levels):
        return functools.partial(draw_by_descent, tree)
    pool = build_pool(tree.pruned_below(height))

    def draw(seed: Seed, counter: tuple[Array, Array], row: tuple[Array, ...]) -> Array:
        node = pool.draw(random_words(seed, Purpose.ALIAS_POOL, *counter), row)
        return draw_from_subtrees(tree, seed, counter, row, materialize(node), height)

    return draw


def cheapest_pool_height(weights: Weights, draws: int) -> int:
    """The `height` at which `pool_and_descent` is quickest, including the pool's set-up.

    `draws` counts the draws from all rows together.
    """
    depth, items = tree_depth(weights.size), planned_size(weights.values.shape)
    if draws < planned_size(weights.batch_shape):
        # With fewer draws than rows, `transition` may read only the rows that it needs and descend
        # from their roots. Its values must be the same either way, so no pool is used.
        return depth

    def cost(height: int) -> float:
        """The time on a CPU, in units of one draw descending one level."""
        if height == depth:
            return draws * depth
        building = tuning.POOL_FIXED_COST + tuning.POOL_COST_PER_ITEM * items / FANOUT**height
        return building + draws * (height + tuning.POOL_COST_PER_DRAW)

    fitting = [h for h in range(depth + 1) if weights.size <= MAX_POOL_ITEMS * FANOUT**h]
    return min(fitting, key=cost)


@compiled()
def pool_from_weights(weights: Weights, size: Array | None) -> tuple[AliasPool, Report]:
    """Build the alias pool of each row, and report the worst fault in the weights."""
    tree = build_tree(weights)
    return build_pool(tree, size), report_worst(tree.faults())


@jax.jit
def build_pool(tree: WeightTree, size: Array | None = None) -> AliasPool:
    """Build each row's pool. If the rows end in zeros of padding, `size` is their true length."""
    weights = tree.weights
    mass = weights.mass(tree.row_max[..., None])
    keep, copies = split_shares(mass, tree.total[..., None], weights.size if size is None else size)
    pool, ends = jnp.vectorize(fill_pool, signature="(n)->(m),(n)")(copies)
    # A pool of 16-bit indices is half the size, so more of it stays in the cache.
    return AliasPool(keep, pool.astype(np.uint16) if weights.size <= 2**16 else pool, ends[..., -1])


def split_shares(mass: Array, total: Array, size: Array | int) -> tuple[Array, Array]:
    """Return each item's probability of keeping its slot, and its number of copies in the pool.

    `total` and `size` are the sum of masses and the number of items in the item's row. Both results
    are zero in a row that is not valid.
    """
    share = jnp.where(is_valid_total(total), mass * (jnp.asarray(2 * size, np.float32) / total), 0)
    share = materialize(share)  # both parts must come from the same rounding
    copies = jnp.floor(share)
    return share - copies, copies.astype(np.int32)


def fill_pool(copies: Array) -> tuple[Array, Array]:
    """Return a pool that holds index i `copies[i]` times, and where each index's copies end."""
    (size,) = copies.shape
    if size > MAX_POOL_ITEMS:
        raise ValueError(f"a table holds at most {MAX_POOL_ITEMS} items, got {size}")
    ends = prefix_sum(copies)
    # The shares add up to 2n, but rounding can raise them by up to two parts in a million.
    capacity = 2 * size + size // 2**15
    return expand_runs(ends, capacity), ends


def draw_from_pool(
    words: Words,
    size: Array | int,
    pool_size: Array,
    read_slot: Callable[[Array], tuple[Array, Array]],
    read_pool: Callable[[Array], Array],
) -> Array:
    """Turn random words into items, however the tables are stored. A bad row gives `BAD_INDEX`.

    Args:
        words: Four random words for each draw. Two choose the slot and whether it keeps its item,
            and two choose a place in the pool.
        size: The number of items in each draw's row.
        pool_size: The length of that row's pool, or 0 if the row is bad.
        read_slot: Returns a slot's probability of keeping its item, and that item. It is also
            called on slots from `size` up, for which its result is ignored.
        read_pool: Returns the item at a place in the pool.
    """
    # The whole part is the slot. The fraction that is left is a uniform to compare with `keep`.
    slot, high, low = scale_fraction(words[0], words[1], 2 * size)
    slot = slot.astype(np.int32)
    keep, item = read_slot(slot)
    place = scale_fraction(words[2], words[3], pool_size)[0].astype(np.int32)
    drawn = jnp.where((slot < size) & (fraction_as_float(high, low) < keep), item, read_pool(place))
    return jnp.where(pool_size > 0, drawn, BAD_INDEX)
