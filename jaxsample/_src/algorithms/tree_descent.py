"""Draws with replacement, by descending a tree of pairwise sums (a sum tree).

The leaves are the items' masses, which are their weights rescaled by the row's maximum. A draw
starts at the root, and at each fork takes one side in proportion to its sum. Only every third level
of sums is stored, so a stored node has eight children. Items have height 0, their parents have
height 1, and so on.

Every fork compares the share of its lighter side with a uniform number that is precise near zero.
No prefix sum is ever formed, so a light item keeps its relative precision beside heavy ones, and a
side with no mass is never taken.

Building the tree takes O(n) time, and each draw takes O(log n).
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import fuse_into_reader, materialize
from jaxsample._src.backend.indexing import gather_clipped
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.numerics.philox import Purpose, Seed, Words, random_words
from jaxsample._src.numerics.rescaled_weights import Weights, is_valid_total
from jaxsample._src.numerics.variates import fraction_as_float

FANOUT = 8

ChildMasses = Callable[[int, Array], list[Array]]
"""Takes the children's height and their parents' indices. Returns an array of masses per child."""

ChooseChild = Callable[[int, list[Array]], Array]
"""Takes the children's height and their masses. Returns the chosen child, from 0 to 7."""


class WeightTree(NamedTuple):
    """A tree of sums for each row of `weights`. The leaves' masses are recomputed when needed."""

    weights: Weights
    row_max: Array  # [*batch]
    levels: tuple[Array, ...]  # `levels[h - 1]` holds the sums at height h; the last is the root

    @property
    def total(self) -> Array:
        return self.levels[-1][..., 0]

    def faults(self) -> Array:
        return self.weights.faults(self.row_max, self.total)

    def rescale(self, values: Array) -> Array:
        """Turn some of the row's weights or logits into masses. For unbatched trees only."""
        return self.weights.mass_of(values, self.row_max)

    def log_probs(self, weights: Weights, indices: Array | None = None) -> Array:
        """The log-probabilities of all items, or of `[*batch, k]` indices.

        They are differentiable in `weights`, which must be those that the tree was built from.
        """
        return weights.log_probs(
            self.row_max, weights.differentiable_total(self.row_max, self.total), indices
        )

    def log_mass_without(self, indices: Array) -> Array:
        """The log of the total mass of all items other than the `[*batch, k]` indices.

        The remaining items are summed afresh, because subtracting from the total would lose them to
        cancellation.
        """
        rest = build_tree(self.weights.without(indices))
        return rest.weights.log_scale(rest.row_max, self.row_max) + jnp.log(rest.total)

    def pruned_below(self, height: int) -> "WeightTree":
        """The upper part of this tree, in which the nodes at `height` serve as the items."""
        if not height:
            return self
        unscaled = jnp.ones_like(self.total)
        return WeightTree(Weights(self.levels[height - 1]), unscaled, self.levels[height:])


def tree_depth(size: int) -> int:
    """The height of the root above `size` items: `ceil(log8(size))`, and at least 1."""
    return max(1, -(-(size - 1).bit_length() // 3))


@jax.jit
def build_tree(weights: Weights, row_max: Array | None = None) -> WeightTree:
    """Build the tree of each row. No gradient flows through it.

    Pass `row_max` if `weights` is only a part of each row, so that all parts share one scale.
    """
    weights = lax.stop_gradient(weights)
    row_max = weights.row_max() if row_max is None else row_max
    to_mass = functools.partial(weights.mass_of, row_max=row_max[..., None])
    levels = [sum_blocks(weights.values, to_mass)]
    while levels[-1].shape[-1] > 1:
        levels.append(sum_blocks(levels[-1]))
    return WeightTree(weights, row_max, tuple(levels))


def draw_by_descent(
    tree: WeightTree, seed: Seed, counter: tuple[Array, Array], row: tuple[Array, ...] = ()
) -> Array:
    """Draw one item for each counter, or `BAD_INDEX` from a row that is not valid.

    Args:
        tree: The tree to descend from its root.
        seed: The key of the random words.
        counter: Two arrays that broadcast together. Each pair of values addresses the random words
            of one draw.
        row: For each of the tree's batch axes, the index that each draw uses.
    """
    root = jnp.zeros(jnp.broadcast_shapes(*(part.shape for part in counter)), np.int32)
    return draw_from_subtrees(tree, seed, counter, row, root, len(tree.levels))


def draw_from_subtrees(
    tree: WeightTree,
    seed: Seed,
    counter: tuple[Array, Array],
    row: tuple[Array, ...],
    node: Array,
    from_height: int,
) -> Array:
    """Like `draw_by_descent`, but start each draw at its `node`, which is at `from_height`."""
    to_mass = functools.partial(tree.weights.mass_of, row_max=gather_clipped(tree.row_max, *row))
    layers = tree.weights.values, *tree.levels

    def child_masses(height: int, node: Array) -> list[Array]:
        return gather_children(layers[height], row, node, to_mass if height == 0 else _identity)

    item = descend(node, from_height, child_masses, random_child_chooser(seed, counter))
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


def random_child_chooser(seed: Seed, counter: tuple[Array, Array]) -> ChooseChild:
    """Choose each child in proportion to its mass, independently for each counter and level."""
    return lambda height, masses: choose_child(
        masses, random_words(seed, Purpose.TREE, *counter, height)
    )


def _identity(values: Array) -> Array:
    return values


def sum_blocks(values: Array, to_mass: Callable[[Array], Array] = _identity) -> Array:
    """Sum `to_mass(values)` over each block of eight on the last axis.

    The last block may be short, and the result may end in zeros of padding.
    """
    size = values.shape[-1]
    whole = size - size % FANOUT  # where the whole blocks end, and any short one starts
    sums = []
    for start, stop, width in (0, whole, FANOUT), (whole, size, size - whole):
        if start < stop:
            # XLA fuses a sum of separate columns into one vectorised loop, unlike a reduction.
            blocks = values[..., start:stop].reshape(
                *values.shape[:-1], (stop - start) // width, width
            )
            columns = [blocks[..., column] for column in range(width)]
            sums.append(materialize(pairwise_sum([to_mass(column) for column in columns])))
    if padding := _padding(-(-size // FANOUT)):
        sums.append(jnp.zeros_like(sums[0], shape=(*values.shape[:-1], padding)))
    return materialize(jnp.concatenate(sums, axis=-1)) if len(sums) > 1 else sums[0]


def level_size(size: int, height: int) -> int:
    """The length of the level at `height` above `size` items, including its padding."""
    for _ in range(height):
        size = -(-size // FANOUT)
        size += _padding(size)
    return size


def _padding(size: int) -> int:
    """How many zeros to append to a level of `size` nodes.

    They let the next few levels divide evenly into blocks. Each short last block would be one more
    kernel to compile.
    """
    levels = min(tree_depth(size) - 1, tuning.PADDED_LEVELS)
    return -size % FANOUT**levels if size < tuning.MAX_PADDED_LEVEL_SIZE else 0


def pairwise_sum(terms: Sequence[Array]) -> Array:
    """Add the terms as a binary tree, split at the same places as in `bisect_children`."""
    if len(terms) == 1:
        return terms[0]
    half = 1 << ((len(terms) - 1).bit_length() - 1)  # the largest power of two below the length
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:])


def gather_children(
    layer: Array, row: tuple[Array, ...], node: Array, to_mass: Callable[[Array], Array] = _identity
) -> list[Array]:
    """Read the masses of each node's children from `layer`, as one array per child.

    A child past the layer's end has zero mass. `row` indexes the layer's batch axes.
    """
    size = layer.shape[-1]
    if size <= FANOUT:  # the only parent is the root
        return [to_mass(gather_clipped(layer[..., column], *row)) for column in range(size)]
    masses = []
    for column in range(FANOUT):
        child = node * FANOUT + column
        mass = to_mass(fuse_into_reader(gather_clipped(layer, *row, child)))
        is_in_every_block = column <= (size - 1) % FANOUT
        masses.append(mass if is_in_every_block else jnp.where(child < size, mass, 0))
    return masses


def choose_child(masses: Sequence[Array], words: Words) -> Array:
    """Draw the index of one of up to eight masses, with one fork for each bit of the index.

    Three forks need three 64-bit uniforms, but there are only four 32-bit words. So each fork has
    its own upper word, and all share the lower one. The lower word decides a fork only once in
    2**32 draws, so sharing it moves no probability by more than 2**-64.
    """
    index = bisect_children(
        masses,
        lambda bit, left, right: draw_branch(left, right, fraction_as_float(words[bit], words[3])),
    )
    return jnp.broadcast_to(index, words[0].shape)


def bisect_children(
    masses: Sequence[Array], goes_right: Callable[[int, Array, Array], Array]
) -> Array:
    """Find the index of one mass by halving the candidates, from the index's top bit down.

    At each fork, `goes_right(bit, left_sum, right_sum)` says which half to keep.
    """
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


def draw_branch(left: Array, right: Array, uniform: Array) -> Array:
    """True with probability `right / (left + right)`, given a `fraction_as_float`.

    The lighter side gets the uniforms near zero, where a float32 is most precise.
    """
    takes_lighter = uniform * (left + right) < jnp.minimum(left, right)
    return takes_lighter == (right <= left)
