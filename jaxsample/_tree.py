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

from jaxsample import _bits
from jaxsample._bits import Purpose, Seed, Words
from jaxsample._faults import BAD_INDEX
from jaxsample._inputs import pick
from jaxsample._schedule import settle
from jaxsample._weights import Weights, is_sound

FANOUT = 8


class Tree(NamedTuple):
    weights: Weights
    peak: Array
    levels: tuple[Array, ...]  # from the leaves' parents up to the root

    @property
    def total(self) -> Array:
        return self.levels[-1][..., 0]

    def faults(self) -> Array:
        return self.weights.faults(self.peak, self.total)

    def mass_of(self, values: Array) -> Array:
        """Of some of the values, in a tree of one row."""
        return _mass(self.weights, self.peak, values)

    def log_probs(self, weights: Weights, indices: Array | None = None) -> Array:
        """Differentiable in `weights`, which must be those that the tree was built from."""
        return weights.log_probs(self.peak, weights.total(self.peak, self.total), indices)

    def log_mass_without(self, indices: Array) -> Array:
        """The log of the mass outside `[*batch, k]` indices. Subtracting them would cancel."""
        rest = build(self.weights.without(indices))
        return rest.weights.log_scale(rest.peak, self.peak) + jnp.log(rest.total)

    def above(self, height: int) -> "Tree":
        """The tree whose items are this one's nodes at `height`."""
        if not height:
            return self
        unscaled = jnp.ones_like(self.total)
        return Tree(Weights(self.levels[height - 1]), unscaled, self.levels[height:])


def depth(size: int) -> int:
    return max(1, -(-(size - 1).bit_length() // 3))


@jax.jit
def build(weights: Weights, peak: Array | None = None) -> Tree:
    """A tree is a constant: no gradient flows through it."""
    weights = lax.stop_gradient(weights)
    peak = weights.peak() if peak is None else peak
    levels = [sum_blocks(weights.values, functools.partial(_mass, weights, peak[..., None]))]
    while levels[-1].shape[-1] > 1:
        levels.append(sum_blocks(levels[-1]))
    return Tree(weights, peak, tuple(levels))


def draw(
    tree: Tree, seed: Seed, counter: tuple[Array, Array], row: tuple[Array, ...] = ()
) -> Array:
    """One draw for each counter. `row` indexes the tree's batch axes, if it has any."""
    root = jnp.zeros(jnp.broadcast_shapes(*(part.shape for part in counter)), np.int32)
    return descend(tree, seed, counter, row, root, len(tree.levels))


def descend(
    tree: Tree,
    seed: Seed,
    counter: tuple[Array, Array],
    row: tuple[Array, ...],
    node: Array,
    from_height: int,
) -> Array:
    """As `draw`, from among the items under each node."""
    to_mass = functools.partial(_mass, tree.weights, pick(tree.peak, *row))
    layers = (tree.weights.values, *tree.levels)[:from_height]
    for height, layer in reversed(list(enumerate(layers))):
        masses = children(layer, row, node, to_mass if height == 0 else _same)
        words = _bits.words(seed, Purpose.TREE, *counter, height)
        node = settle(node * FANOUT + choose(masses, words))
    return jnp.where(is_sound(pick(tree.total, *row)), node, BAD_INDEX)


def _same(values: Array) -> Array:
    return values


def _mass(weights: Weights, peak: Array, values: Array) -> Array:
    return weights.holding(values).mass(peak)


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
            sums.append(settle(pairwise_sum([to_mass(column) for column in columns])))
    if padding := _padding(-(-size // FANOUT)):
        sums.append(jnp.zeros_like(sums[0], shape=(*values.shape[:-1], padding)))
    return settle(jnp.concatenate(sums, axis=-1)) if len(sums) > 1 else sums[0]


def _padding(size: int) -> int:
    """Zeros that spare the next levels a short last run, each of which is a kernel to compile."""
    return -size % FANOUT ** min(depth(size) - 1, 3) if size < 2**15 else 0


def pairwise_sum(terms: Sequence[Array]) -> Array:
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return pairwise_sum(terms[:half]) + pairwise_sum(terms[half:])


def children(
    layer: Array, row: tuple[Array, ...], node: Array, to_mass: Callable[[Array], Array] = _same
) -> list[Array]:
    """The masses under each node, with zero for those past the layer's end."""
    size = layer.shape[-1]
    if size <= FANOUT:
        return [to_mass(pick(layer[..., column], *row)) for column in range(size)]
    masses = []
    for column in range(FANOUT):
        child = node * FANOUT + column
        # Without the barrier, XLA's CPU backend would store each gather before using it.
        mass = to_mass(lax.optimization_barrier(pick(layer, *row, child)))
        masses.append(mass if column <= (size - 1) % FANOUT else jnp.where(child < size, mass, 0))
    return masses


def choose(masses: Sequence[Array], words: Words) -> Array:
    """The index of one of up to eight masses, by one fork for each bit.

    Each fork has its own upper word and all share the lower one. That word decides a fork only
    once in 2**32 draws, so sharing it moves no probability by more than 2**-64.
    """
    index = follow_forks(masses, lambda bit, left, right: fork(left, right, words[bit], words[3]))
    return jnp.broadcast_to(index, words[0].shape)


def follow_forks(masses: Sequence[Array], goes_right: Callable[..., Array]) -> Array:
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


def fork(left: Array, right: Array, high: Array, low: Array) -> Array:
    """True with probability `right / (left + right)`."""
    takes_lighter = _bits.unit(high, low) * (left + right) < jnp.minimum(left, right)
    return takes_lighter == (right <= left)
