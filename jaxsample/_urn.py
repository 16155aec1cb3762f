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

from jaxsample import _bits, _tree
from jaxsample._bits import Purpose, Seed, Words
from jaxsample._export import exportable, planned_size
from jaxsample._faults import BAD_INDEX, Report, worst
from jaxsample._inputs import pick
from jaxsample._mesh import compiled
from jaxsample._schedule import prefix_sum, run_indices, settle
from jaxsample._weights import Weights, is_sound

MAX_SIZE = 2**29  # the pool's positions must fit in int32


@exportable
class Urn(NamedTuple):
    keep: Array  # [..., n]
    pool: Array  # [..., a little over 2n]
    pool_size: Array  # [...], and 0 for a bad row

    def draw(self, words: Words, row: tuple[Array, ...] = ()) -> Array:
        """One draw for each set of words. `row` indexes the batch axes, if there are any."""
        return draw(
            words,
            self.keep.shape[-1],
            pick(self.pool_size, *row),
            lambda slot: (pick(self.keep, *row, slot), slot),
            lambda place: pick(self.pool, *row, place).astype(np.int32),
        )


def draw_from_tree(
    tree: _tree.Tree,
    seed: Seed,
    counter: tuple[Array, Array],
    row: tuple[Array, ...],
    height: int,
) -> Array:
    """As `_tree.draw`, but an urn chooses among the nodes at `height`, unless that is the root."""
    if height == len(tree.levels):
        return _tree.draw(tree, seed, counter, row)
    node = build(tree.above(height)).draw(_bits.words(seed, Purpose.URN, *counter), row)
    return _tree.descend(tree, seed, counter, row, settle(node), height)


def cheapest_height(weights: Weights, draws: int) -> int:
    """Where an urn that serves only `draws` draws, from all rows together, should stand."""
    depth, items = _tree.depth(weights.size), planned_size(weights.values.shape)
    if draws < planned_size(weights.batch_shape):
        return depth  # whatever the costs, as `transition` may then read only the rows it needs

    def cost(height: int) -> float:
        """In descents of one level, as measured on a CPU."""
        if height == depth:
            return draws * depth
        return 10_000 + 3 * items / _tree.FANOUT**height + draws * (height + 0.8)

    fitting = [h for h in range(depth + 1) if weights.size <= MAX_SIZE * _tree.FANOUT**h]
    return min(fitting, key=cost)


@compiled()
def from_weights(weights: Weights) -> tuple[Urn, Report]:
    """An urn for each row, and a fault code."""
    tree = _tree.build(weights)
    return build(tree), worst(tree.faults())


@jax.jit
def build(tree: _tree.Tree) -> Urn:
    weights = tree.weights
    mass = weights.mass(tree.peak[..., None])
    keep, copies = apportion(mass, tree.total[..., None], weights.size)
    pool, ends = jnp.vectorize(fill_pool, signature="(n)->(m),(n)")(copies)
    # A narrow pool stays in the cache for longer.
    return Urn(keep, pool.astype(np.uint16) if weights.size <= 2**16 else pool, ends[..., -1])


def apportion(mass: Array, total: Array, size: Array | int) -> tuple[Array, Array]:
    """Each item's chance to keep its own slot, and its number of copies in the pool."""
    share = jnp.where(is_sound(total), mass * (jnp.asarray(2 * size, np.float32) / total), 0)
    share = settle(share)  # both parts must come from the same rounding
    copies = jnp.floor(share)
    return share - copies, copies.astype(np.int32)


def fill_pool(copies: Array) -> tuple[Array, Array]:
    """Each index repeated `copies` times, and where each one's run ends."""
    (size,) = copies.shape
    if size > MAX_SIZE:
        raise ValueError(f"a table holds at most {MAX_SIZE} items, got {size}")
    ends = prefix_sum(copies)
    capacity = 2 * size + size // 2**15  # rounding can lift the shares by 2e-6 at most
    return run_indices(ends, capacity), ends


def draw(
    words: Words,
    size: Array | int,
    pool_size: Array,
    read_slot: Callable[[Array], tuple[Array, Array]],
    read_pool: Callable[[Array], Array],
) -> Array:
    """The map from words to items. `read_slot` gives a slot's chance and its item."""
    slot, high, low = _bits.scale(words[0], words[1], 2 * size)
    slot = slot.astype(np.int32)
    keep, item = read_slot(slot)
    place = _bits.scale(words[2], words[3], pool_size)[0].astype(np.int32)
    drawn = jnp.where((slot < size) & (_bits.unit(high, low) < keep), item, read_pool(place))
    return jnp.where(pool_size > 0, drawn, BAD_INDEX)
