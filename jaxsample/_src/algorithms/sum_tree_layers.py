"""The storage of a `SumTree`: a tree of sums whose weights can be updated.

Item i has a priority, and a mass of `priority ** alpha`. The masses are the leaves of a tree in
which each node is the sum of eight children. A second tree tracks the largest priority and the
smallest non-zero mass. `sum_tree_draws` draws from the sums.

Every mass and sum carries its own binary exponent, so none overflows or underflows. An update
recomputes each sum on a changed path from its children, rather than adding a difference to it. So
the sums never drift, and equal those of a freshly built tree.

Building takes O(n) time, updating an item takes O(log n), and reading either extreme takes O(1).
"""

import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.algorithms.tree_descent import FANOUT, pairwise_sum, tree_depth
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled, default_promotion
from jaxsample._src.backend.indexing import gather_clipped, only_where
from jaxsample._src.backend.jax_export import exportable, planned_size
from jaxsample._src.numerics.float_bits import (
    falling_negatives,
    place_among_negatives,
    power_of_two,
)
from jaxsample._src.numerics.rescaled_weights import Weights

_ZERO_EXPONENT = np.int16(-(2**15))  # the exponent of a zero weight, below that of any other
_SKIPPED = np.int32(2**31 - 1)  # an index past every tree's end, which a scatter drops
_SUM_BITS = FANOUT.bit_length() - 1  # log2(FANOUT)
# No draw descends the tree of extremes, so its blocks can be wide. It has no root: it stops at the
# first layer of at most `_MAX_TOP_EXTREMES` entries, which is searched whole.
_EXTREMES_BITS = 5
_EXTREMES_FANOUT = 2**_EXTREMES_BITS
_MAX_TOP_EXTREMES = 1024

T = TypeVar("T")


@exportable
class Scaled(NamedTuple):
    """The number `mantissa * 2**exponent`.

    Each number has its own exponent, because no shared scale would suit all the weights that later
    updates may bring. A user's weights may arrive in this form as NumPy values. Inside a tree, the
    mantissas are float32 and the exponents int16.
    """

    mantissa: Any
    exponent: Any


@exportable
class Extremes(NamedTuple):
    """The extreme values of each item, or of each block of items."""

    largest: Array  # the largest priority
    lightest: Array  # the smallest non-zero mass, as a `_mass_sort_key`; inf if there is none


@exportable
class Layers(NamedTuple):
    """All the arrays of a `SumTree`."""

    priorities: Array  # as given, in float32; zero in place of a bad one
    sums: tuple[Scaled, ...]  # from the masses upwards, padded to whole blocks; then the root
    extremes: tuple[Extremes, ...]  # from the items' blocks upwards; none in a small tree


class Items(NamedTuple):
    """What a tree stores for each of some items."""

    priorities: Array
    masses: Scaled  # `priorities ** alpha`; the mantissa is in [0.5, 1), or 0, or NaN if bad


def as_items(weights: Scaled, alpha: float) -> tuple[Items, Array]:
    """Convert weights to the form in which a tree stores them, and give each one's fault code.

    `alpha` must be from 0 to 16, so that the exponent of every mass fits an int16.
    """
    values = lax.stop_gradient(weights.mantissa)
    mantissa, exponent = Weights(values).mantissa_and_exponent()
    # Each weight is checked as a row of one item. A zero gets a total of 1, so that it is no fault.
    faults = Weights(values).faults(row_max=mantissa, total=jnp.where(mantissa == 0, 1, mantissa))
    fraction, extra_exponent = jnp.frexp(mantissa)
    exponent = exponent + extra_exponent + weights.exponent
    drawable = (mantissa > 0) & (faults == 0)
    priorities = jnp.where(drawable, as_float(Scaled(fraction, exponent)), 0)
    if alpha != 1:
        # The mass is 2 ** (alpha * exponent + alpha * log2(fraction)). The first product can be
        # large, and rounding it would cost the mass its precision. So alpha is split. Its
        # nearest multiple of 1/32 has at most 9 significant bits and an exponent at most 11, so
        # their product is exact in float32. Only the small `fine` part is rounded.
        coarse_alpha = round(alpha * 32) / 32
        old_exponent = exponent.astype(np.float32)
        fine = old_exponent * (alpha - coarse_alpha) + alpha * jnp.log2(fraction)
        new_exponent = jnp.round(old_exponent * coarse_alpha + fine)
        fraction = jnp.exp2((old_exponent * coarse_alpha - new_exponent) + fine)
        exponent = new_exponent.astype(np.int32) + (fraction >= 1)
        fraction = jnp.where(fraction >= 1, fraction / 2, fraction)
    masses = Scaled(
        jnp.where(faults > 0, np.nan, jnp.where(drawable, fraction, 0)),
        jnp.where(drawable, exponent.astype(np.int16), _ZERO_EXPONENT),
    )
    return Items(priorities, masses), faults


@default_promotion()
def as_float(value: Scaled) -> Array:
    """Convert to the nearest float32, which may be zero or infinite."""
    exponent = value.exponent.astype(np.int32).clip(-250, 250)
    # The power is applied in two halves, as it may not fit a float32 even when the product does.
    return value.mantissa * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


def _padded(values: Array, multiple: int, filler: ArrayLike = 0) -> Array:
    return materialize(jnp.pad(values, (0, -len(values) % multiple), constant_values=filler))


def _padded_sums(layer: Scaled, multiple: int) -> Scaled:
    return Scaled(
        _padded(layer.mantissa, multiple), _padded(layer.exponent, multiple, _ZERO_EXPONENT)
    )


def build(items: Items) -> Layers:
    """Build the sums and the extremes above a vector of items."""
    size = len(items.priorities)
    # The items are padded to whole blocks of both trees, if there is a tree of extremes.
    block_size = FANOUT if size <= _MAX_TOP_EXTREMES else _EXTREMES_FANOUT
    priorities = _padded(items.priorities, block_size)
    layer, sums = items.masses, []
    for _ in range(tree_depth(size)):
        sums.append(_padded_sums(layer, block_size))
        layer = _sum_children(sums[-1])
        block_size = FANOUT  # the higher layers belong to the tree of sums alone
    below: Items | Extremes = Items(priorities, sums[0])
    extremes = []
    while len(below[0]) > _MAX_TOP_EXTREMES:
        largest, lightest = _block_extremes(below)
        below = Extremes(
            _padded(largest, _EXTREMES_FANOUT), _padded(lightest, _EXTREMES_FANOUT, np.inf)
        )
        extremes.append(below)
    return Layers(priorities, (*sums, layer), tuple(extremes))


def update(layers: Layers, indices: Array, new_items: Items) -> Layers:
    """Store `new_items` at a vector of `indices`, and recompute the nodes above them.

    Each index must be in range, or come from `mark_skipped`. Of repeated indices, the last wins.
    """

    def scatter(old: T, places: Array, new: T, mode: str = "promise_in_bounds") -> T:
        def scatter_leaf(old: Array, new: Array) -> Array:
            return old.at[places].set(materialize(new), mode=mode, wrap_negative_indices=False)

        return jax.tree.map(scatter_leaf, old, new)

    # A scatter does not define which of several writes to one index wins, so they must all write
    # the same item. To agree on it, each first writes a vote over the old priority: a negative
    # float that encodes its position in `indices`, and is lower for a later one. The minimum that
    # remains at each index is decoded to the position of the last write.
    votes = falling_negatives(indices.size)
    ballots = layers.priorities.at[indices].min(votes, mode="drop", wrap_negative_indices=False)
    winners = materialize(place_among_negatives(gather_clipped(ballots, indices)))
    new_items = jax.tree.map(lambda part: gather_clipped(part, winners), new_items)
    # This overwrites every vote. Starting again from `layers.priorities` would need a copy of it.
    items = scatter(Items(ballots, layers.sums[0]), indices, new_items, mode="drop")

    # A skipped index is clipped to the last leaf, maybe padding. Recomputing its path is harmless.
    leaves = materialize(jnp.minimum(indices, len(ballots) - 1))
    sums, nodes = [items.masses], leaves
    for layer in layers.sums[1:]:
        nodes = materialize(nodes >> _SUM_BITS)  # all layers then share one compiled kernel
        # A layer that is small, or no longer than `indices`, is quicker to recompute whole.
        if len(layer.mantissa) <= max(
            planned_size(indices.shape), tuning.MAX_RECOMPUTED_LEVEL_SIZE
        ):
            sums.append(_padded_sums(_sum_children(sums[-1]), len(layer.mantissa)))
        else:
            sums.append(scatter(layer, nodes, _sum_children(sums[-1], nodes)))
    extremes: list[Extremes] = []
    nodes = leaves
    for blocks in layers.extremes:
        nodes = materialize(nodes >> _EXTREMES_BITS)
        below = extremes[-1] if extremes else items
        extremes.append(scatter(blocks, nodes, _block_extremes(below, nodes)))
    return Layers(items.priorities, tuple(sums), tuple(extremes))


# `order_after_read` needs XLA to merge equal reads, which barriers on the arguments would prevent.
@compiled(isolates=False)
def read(layers: Layers, indices: Array) -> Items:
    """The items at `indices`, clipped to the tree."""
    items = Items(layers.priorities, layers.sums[0])
    return jax.tree.map(lambda part: materialize(gather_clipped(part, indices)), items)


def order_after_read(old: Items, indices: Array) -> Array:
    """Return `indices` unchanged, but make XLA believe that they depend on the `old` items.

    XLA updates an array in place only if it knows that every read of it comes first, and otherwise
    copies it. An update at the returned indices has to wait for the read of `old`. XLA merges equal
    reads, so the update also waits for `importance_weights` or `get` at the same indices.
    """
    # Always False, as no priority is negative, but XLA cannot know that.
    never = (old.priorities < 0) & (old.masses.mantissa < 0) & (old.masses.exponent < 0)
    return indices + never


def mark_skipped(indices: Array, where: Array | None) -> Array:
    """Mark the indices at which `where` is False, so that `update` ignores them."""
    return only_where(where, indices, _SKIPPED)


def largest_priority(layers: Layers) -> Array:
    return _top_extremes(layers).largest.max(axis=-1)


def lightest_mass(layers: Layers) -> Scaled:
    """The smallest non-zero mass. Its relative error is about 1e-7 times its exponent."""
    sort_key = _top_extremes(layers).lightest.min(axis=-1)
    exponent = jnp.floor(sort_key)
    return Scaled((sort_key - exponent + 1) / 2, exponent)


def _top_extremes(layers: Layers) -> Extremes:
    if layers.extremes:
        return layers.extremes[-1]
    return Extremes(layers.priorities, _mass_sort_key(layers.sums[0]))


def _mass_sort_key(mass: Scaled) -> Array:
    """One float that increases with an item's mass, even a mass outside float32's range.

    Its whole part is the exponent, and its fraction is the mantissa mapped from [0.5, 1) to [0, 1).
    A zero or bad mass gives inf, so that a minimum ignores it.
    """
    return jnp.where(mass.mantissa > 0, mass.exponent + (2 * mass.mantissa - 1), np.inf)


def _block_extremes(layer: Items | Extremes, nodes: Array | None = None) -> Extremes:
    """The extremes of the blocks of `layer` that `nodes` index, or of all its blocks."""
    blocks = jax.tree.map(lambda part: part.reshape(-1, _EXTREMES_FANOUT), layer)
    if nodes is not None:
        blocks = jax.tree.map(lambda part: gather_clipped(part, nodes), blocks)
    if isinstance(blocks, Items):
        blocks = Extremes(blocks.priorities, _mass_sort_key(blocks.masses))
    return Extremes(blocks.largest.max(axis=-1), blocks.lightest.min(axis=-1))


def scaled_children(layer: Scaled, node: Array | None = None) -> tuple[list[Array], Array]:
    """Read from `layer` the eight children of each `node`, or of all nodes, on a common scale.

    The results are those of `to_common_scale`.
    """
    blocks = Scaled(*(part.reshape(-1, FANOUT) for part in layer))
    if node is not None:
        # Whole blocks are gathered, because XLA would spread many small gathers over threads.
        blocks = Scaled(*(gather_clipped(part, node) for part in blocks))
    return to_common_scale(*([part[..., column] for column in range(FANOUT)] for part in blocks))


def to_common_scale(mantissas: list[Array], exponents: list[Array]) -> tuple[list[Array], Array]:
    """Rescale the mantissas to the largest of the exponents. Return them and that exponent."""
    exponents = [exponent.astype(np.int32) for exponent in exponents]
    max_exponent = functools.reduce(jnp.maximum, exponents)
    scales = [power_of_two(exponent - max_exponent) for exponent in exponents]
    return list(map(jnp.multiply, mantissas, scales)), max_exponent


def _sum_children(layer: Scaled, node: Array | None = None) -> Scaled:
    """Sum the children of each `node`, or of all nodes. The mantissa is not normalised."""
    masses, exponent = scaled_children(layer, node)
    return Scaled(pairwise_sum(masses), exponent.astype(np.int16))
