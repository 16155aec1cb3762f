"""Draws by descending a tree of pairwise sums: O(n) to build, O(log n) a draw.

Every fork compares its lighter side with a uniform number that is precise near zero. No prefix
sum is ever formed, so a light item keeps its relative precision beside heavy ones. Only every
third layer of sums is stored, which gives each stored node eight children.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.numerics.philox import Purpose, Seed, Words, random_words
from jaxsample._src.numerics.variates import fraction_as_float
from jaxsample._src.numerics.weights import Weights, is_valid_total

FANOUT = 8

ChildMasses = Callable[[int, Array], list[Array]]
"""From the children's height and their parents' numbers, to one array of masses for each child."""

ChooseChild = Callable[[int, list[Array]], Array]
"""From the children's height and their masses, to the number of one child, from 0 to 7."""


class WeightTree(NamedTuple):
    weights: Weights
    row_max: Array
    levels: tuple[Array, ...]  # from the leaves' parents up to the root

    @property
    def total(self) -> Array:
        return self.levels[-1][..., 0]

    def faults(self) -> Array:
        return self.weights.faults(self.row_max, self.total)

    def rescale(self, values: Array) -> Array:
        """Of some of the values, in a tree of one row."""
        return _mass(self.weights, self.row_max, values)

    def log_probs(self, weights: Weights, indices: Array | None = None) -> Array:
        """Differentiable in `weights`, which must be those that the tree was built from."""
        return weights.log_probs(self.row_max, weights.total(self.row_max, self.total), indices)

    def log_mass_without(self, indices: Array) -> Array:
        """The log of the mass outside `[*batch, k]` indices. Subtracting them would cancel."""
        rest = build_tree(self.weights.without(indices))
        return rest.weights.log_scale(rest.row_max, self.row_max) + jnp.log(rest.total)

    def above(self, height: int) -> "WeightTree":
        """The tree whose items are this one's nodes at `height`."""
        if not height:
            return self
        unscaled = jnp.ones_like(self.total)
        return WeightTree(Weights(self.levels[height - 1]), unscaled, self.levels[height:])


def tree_depth(size: int) -> int:
    return max(1, -(-(size - 1).bit_length() // 3))


@jax.jit
def build_tree(weights: Weights, row_max: Array | None = None) -> WeightTree:
    """A tree is a constant: no gradient flows through it."""
    weights = lax.stop_gradient(weights)
    row_max = weights.row_max() if row_max is None else row_max
    levels = [sum_blocks(weights.values, functools.partial(_mass, weights, row_max[..., None]))]
    while levels[-1].shape[-1] > 1:
        levels.append(sum_blocks(levels[-1]))
    return WeightTree(weights, row_max, tuple(levels))


def draw_by_descent(
    tree: WeightTree, seed: Seed, counter: tuple[Array, Array], row: tuple[Array, ...] = ()
) -> Array:
    """One draw for each counter. `row` indexes the tree's batch axes, if it has any."""
    root = jnp.zeros(jnp.broadcast_shapes(*(part.shape for part in counter)), np.int32)
    return draw_below(tree, seed, counter, row, root, len(tree.levels))


def draw_below(
    tree: WeightTree,
    seed: Seed,
    counter: tuple[Array, Array],
    row: tuple[Array, ...],
    node: Array,
    from_height: int,
) -> Array:
    """As `draw`, from among the items under each node."""
    to_mass = functools.partial(_mass, tree.weights, gather_clipped(tree.row_max, *row))
    layers = tree.weights.values, *tree.levels

    def child_masses(height: int, node: Array) -> list[Array]:
        return gather_children(layers[height], row, node, to_mass if height == 0 else _same)

    item = descend(node, from_height, child_masses, at_random(seed, counter))
    return jnp.where(is_valid_total(gather_clipped(tree.total, *row)), item, BAD_INDEX)


def descend(node: Array, from_height: int, child_masses: ChildMasses, choose: ChooseChild) -> Array:
    """Go down from each node to an item, one level at a time. Items have height 0.

    Args:
        node: Where each descent starts.
        from_height: The height of those nodes.
        child_masses: Reads the tree, which may be stored in any form.
        choose: Decides which child a descent goes to.
    """
    for height in reversed(range(from_height)):
        masses = child_masses(height, node)
        node = materialize(node * FANOUT + choose(height, masses))
    return node


def at_random(seed: Seed, counter: tuple[Array, Array]) -> ChooseChild:
    """Choose each child in proportion to its mass, independently for each counter and level."""
    return lambda height, masses: choose_child(
        masses, random_words(seed, Purpose.TREE, *counter, height)
    )


def _same(values: Array) -> Array:
    return values


def _mass(weights: Weights, row_max: Array, values: Array) -> Array:
    return weights.with_values(values).mass(row_max)


def sum_blocks(values: Array, to_mass: Callable[[Array], Array] = _same) -> Array:
    """The mass of each run of eight values on the last axis; the last run may be short."""
    size = values.shape[-1]
    whole = size - size % FANOUT
    sums = []
    for start, stop, width in (0, whole, FANOUT), (whole, size, size - whole):
        if start < stop:
            # Separate columns fuse into one vectorised pass, which a reduction does not.
            blocks = values[..., start:stop].reshape(
                *values.shape[:-1], (stop - start) // width, width
            )
            columns = [blocks[..., column] for column in range(width)]
            sums.append(materialize(pairwise_sum([to_mass(column) for column in columns])))
    if padding := _padding(-(-size // FANOUT)):
        sums.append(jnp.zeros_like(sums[0], shape=(*values.shape[:-1], padding)))
    return materialize(jnp.concatenate(sums, axis=-1)) if len(sums) > 1 else sums[0]


def _padding(size: int) -> int:
    """Zeros that spare the next levels a short last run, each of which is a kernel to compile."""
    levels = min(tree_depth(size) - 1, tuning.PADDED_LEVELS)
    return -size % FANOUT**levels if size < tuning.MAX_PADDED_LEVEL_SIZE else 0


def pairwise_sum(terms: Sequence[Array]) -> Array:
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:])


def gather_children(
    layer: Array, row: tuple[Array, ...], node: Array, to_mass: Callable[[Array], Array] = _same
) -> list[Array]:
    """The masses under each node, with zero for those past the layer's end."""
    size = layer.shape[-1]
    if size <= FANOUT:
        return [to_mass(gather_clipped(layer[..., column], *row)) for column in range(size)]
    masses = []
    for column in range(FANOUT):
        child = node * FANOUT + column
        # Without the barrier, XLA's CPU backend would store each gather before using it.
        mass = to_mass(lax.optimization_barrier(gather_clipped(layer, *row, child)))
        masses.append(mass if column <= (size - 1) % FANOUT else jnp.where(child < size, mass, 0))
    return masses


def choose_child(masses: Sequence[Array], words: Words) -> Array:
    """The index of one of up to eight masses, by one fork for each bit.

    Each fork has its own upper word and all share the lower one. That word decides a fork only
    once in 2**32 draws, so sharing it moves no probability by more than 2**-64.
    """
    index = bisect_children(
        masses, lambda bit, left, right: draw_branch(left, right, words[bit], words[3])
    )
    return jnp.broadcast_to(index, words[0].shape)


def bisect_children(masses: Sequence[Array], goes_right: Callable[..., Array]) -> Array:
    """Halve the masses down to one, as `goes_right(bit, left_sum, right_sum)` says."""
    index = jnp.int32(0)
    for bit in reversed(range((len(masses) - 1).bit_length())):
        left, right = masses[: 1 << bit], masses[1 << bit :]
        is_right = goes_right(bit, pairwise_sum(left), pairwise_sum(right))
        index += is_right.astype(np.int32) << bit
        masses = [
            jnp.where(is_right, right[i] if i < len(right) else 0, mass)
            for i, mass in enumerate(left)
        ]
    return index


def draw_branch(left: Array, right: Array, high: Array, low: Array) -> Array:
    """True with probability `right / (left + right)`."""
    takes_lighter = fraction_as_float(high, low) * (left + right) < jnp.minimum(left, right)
    return takes_lighter == (right <= left)
