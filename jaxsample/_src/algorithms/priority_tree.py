"""What a `SumTree` stores, and how an update recomputes it along each changed path."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.tree_descent import FANOUT, pairwise_sum, tree_depth
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled, default_promotion
from jaxsample._src.backend.export import exportable, planned_size
from jaxsample._src.backend.indexing import gather_clipped, only_where
from jaxsample._src.numerics.float_bits import power_of_two
from jaxsample._src.numerics.weights import Weights

_ZERO = np.int16(-(2**15))  # the exponent of a zero weight, below that of any other
_SKIPPED = np.int32(2**31 - 1)  # an index past every tree's end, which a scatter drops
_FIRST_VOTE = 2**30  # the bits of 2.0, above which floats rise as their bits do
_SUM_BITS = FANOUT.bit_length() - 1
# Extremes need no descent, so their blocks are wide, and their top layer is searched whole.
_EXTREMES_BITS = 5
_EXTREMES_FANOUT = 2**_EXTREMES_BITS
_EXTREMES_ON_TOP = 1024


@exportable
class Scaled(NamedTuple):
    """`mantissa * 2**exponent`. No one scale would suit weights that are yet to come."""

    mantissa: Any
    exponent: Any


@exportable
class Extremes(NamedTuple):
    """Of each item, or each block of them."""

    largest: Array  # priority
    lightest: Array  # non-zero mass, as a `_magnitude`; inf if there is none


@exportable
class Layers(NamedTuple):
    priorities: Array  # as given, in float32; zero in place of a bad one
    sums: tuple[Scaled, ...]  # from the items' masses up to the root, each padded to whole blocks
    extremes: tuple[Extremes, ...]  # from the items' blocks upwards; none in a small tree


class Items(NamedTuple):
    priorities: Array
    masses: Scaled  # `priorities ** alpha`, with a mantissa from 0.5 up to 1, or NaN if bad


def as_items(weights: Scaled, alpha: float) -> tuple[Items, Array]:
    """Weights in the form in which they are stored, and their fault codes."""
    values = lax.stop_gradient(weights.mantissa)
    mantissa, exponent = Weights(values).split()
    faults = Weights(values).faults(mantissa, jnp.where(mantissa == 0, 1, mantissa))
    fraction, rest = jnp.frexp(mantissa)
    exponent = exponent + rest + weights.exponent
    drawable = (mantissa > 0) & (faults == 0)
    priorities = jnp.where(drawable, as_float(Scaled(fraction, exponent)), 0)
    if alpha != 1:
        coarse = round(alpha * 32) / 32  # its product with an exponent is exact
        power = exponent.astype(np.float32)
        fine = power * (alpha - coarse) + alpha * jnp.log2(fraction)
        whole = jnp.round(power * coarse + fine)
        fraction = jnp.exp2((power * coarse - whole) + fine)
        exponent = whole.astype(np.int32) + (fraction >= 1)
        fraction = jnp.where(fraction >= 1, fraction / 2, fraction)
    masses = Scaled(
        jnp.where(faults > 0, np.nan, jnp.where(drawable, fraction, 0)),
        jnp.where(drawable, exponent.astype(np.int16), _ZERO),
    )
    return Items(priorities, masses), faults


@default_promotion()
def as_float(value: Scaled) -> Array:
    """The nearest float32, which may be zero or infinite."""
    exponent = value.exponent.astype(np.int32).clip(-250, 250)
    return value.mantissa * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))


def _padded(values: Array, multiple: int, filler: Any = 0) -> Array:
    return materialize(jnp.pad(values, (0, -len(values) % multiple), constant_values=filler))


def _padded_sums(layer: Scaled, multiple: int) -> Scaled:
    return Scaled(_padded(layer.mantissa, multiple), _padded(layer.exponent, multiple, _ZERO))


def build(items: Items) -> Layers:
    size, layer, sums = len(items.priorities), items.masses, []
    fanout = FANOUT if size <= _EXTREMES_ON_TOP else _EXTREMES_FANOUT
    priorities = _padded(items.priorities, fanout)
    for _ in range(tree_depth(size)):
        sums.append(_padded_sums(layer, fanout))
        layer, fanout = _sum(sums[-1]), FANOUT
    below: Items | Extremes = Items(priorities, sums[0])
    extremes = []
    while len(below[0]) > _EXTREMES_ON_TOP:
        largest, lightest = _block_extremes(below)
        below = Extremes(
            _padded(largest, _EXTREMES_FANOUT), _padded(lightest, _EXTREMES_FANOUT, np.inf)
        )
        extremes.append(below)
    return Layers(priorities, (*sums, layer), tuple(extremes))


def update(layers: Layers, indices: Array, fresh: Items) -> Layers:
    """Store `fresh` at a vector of `indices`, each of which is in range or comes from `skip`."""

    def put(old: Any, places: Array, new: Any, mode: str = "promise_in_bounds") -> Any:
        def put_one(old: Array, new: Array) -> Array:
            return old.at[places].set(materialize(new), mode=mode, wrap_negative_indices=False)

        return jax.tree.map(put_one, old, new)

    # A scatter leaves the winner among repeated indices open. So each index first writes a vote
    # into its own priority, below any real one, and the lowest vote elects the last of them.
    votes = -lax.bitcast_convert_type(lax.iota(np.int32, indices.size) + _FIRST_VOTE, np.float32)
    ballots = layers.priorities.at[indices].min(votes, mode="drop", wrap_negative_indices=False)
    winners = materialize(
        lax.bitcast_convert_type(-gather_clipped(ballots, indices), np.int32) - _FIRST_VOTE
    )
    fresh = jax.tree.map(lambda part: gather_clipped(part, winners), fresh)
    items = put(Items(ballots, layers.sums[0]), indices, fresh, mode="drop")

    # A skipped index recomputes the last path from its parts, which changes nothing.
    indices = jnp.minimum(indices, len(ballots) - 1)
    sums, extremes = [items.masses], [items]
    for height, layer in enumerate(layers.sums[1:], 1):
        if len(layer.mantissa) <= max(
            planned_size(indices.shape), tuning.MAX_RECOMPUTED_LEVEL_SIZE
        ):
            sums.append(_padded_sums(_sum(sums[-1]), len(layer.mantissa)))
        else:
            nodes = indices >> _SUM_BITS * height
            sums.append(put(layer, nodes, _sum(sums[-1], nodes)))
    for height, blocks in enumerate(layers.extremes, 1):
        nodes = indices >> _EXTREMES_BITS * height
        extremes.append(put(blocks, nodes, _block_extremes(extremes[-1], nodes)))
    return Layers(items.priorities, tuple(sums), tuple(extremes[1:]))


@compiled(isolates=False)  # or equal reads would not merge
def read(layers: Layers, indices: Array) -> Items:
    """The items at `indices`, clipped to the tree."""
    items = Items(layers.priorities, layers.sums[0])
    return jax.tree.map(lambda part: materialize(gather_clipped(part, indices)), items)


def after_reading(old: Items, indices: Array) -> Array:
    """The same indices, which XLA now takes to depend on the items that lie there.

    XLA copies an array that is updated, unless each read of it is known to come first. It merges
    equal reads, so this also orders those of `importance_weights` or `get` at the same indices.
    """
    # Always False, as no priority is negative, but XLA cannot know that.
    never = (old.priorities < 0) & (old.masses.mantissa < 0) & (old.masses.exponent < 0)
    return indices + never


def skip(indices: Array, where: Array | None) -> Array:
    """The indices, in which `update` ignores those where `where` is False."""
    return only_where(where, indices, _SKIPPED)


def largest_priority(layers: Layers) -> Array:
    return _top_extremes(layers).largest.max(axis=-1)


def lightest_mass(layers: Layers) -> Scaled:
    """The smallest non-zero mass, to about 1e-7 times its exponent."""
    magnitude = _top_extremes(layers).lightest.min(axis=-1)
    exponent = jnp.floor(magnitude)
    return Scaled((magnitude - exponent + 1) / 2, exponent)


def _top_extremes(layers: Layers) -> Extremes:
    if layers.extremes:
        return layers.extremes[-1]
    return Extremes(layers.priorities, _magnitude(layers.sums[0]))


def _magnitude(mass: Scaled) -> Array:
    """One float that rises with a mass of any size: its exponent, plus a fraction."""
    return jnp.where(mass.mantissa > 0, mass.exponent + (2 * mass.mantissa - 1), np.inf)


def _block_extremes(layer: Items | Extremes, nodes: Array | None = None) -> Extremes:
    """Over some or all blocks of a layer."""
    blocks = jax.tree.map(lambda part: part.reshape(-1, _EXTREMES_FANOUT), layer)
    if nodes is not None:
        blocks = jax.tree.map(lambda part: gather_clipped(part, nodes), blocks)
    if isinstance(blocks, Items):
        blocks = Extremes(blocks.priorities, _magnitude(blocks.masses))
    return Extremes(blocks.largest.max(axis=-1), blocks.lightest.min(axis=-1))


def children(layer: Scaled, node: Array | None = None) -> tuple[list[Array], Array]:
    """The eight masses under some or all nodes, on the scale of the largest, and its exponent."""
    blocks = Scaled(*(part.reshape(-1, FANOUT) for part in layer))
    if node is not None:  # whole blocks, as many small gathers would be spread over threads
        blocks = Scaled(*(gather_clipped(part, node) for part in blocks))
    return on_one_scale(*([part[..., column] for column in range(FANOUT)] for part in blocks))


def on_one_scale(mantissas: list[Array], exponents: list[Array]) -> tuple[list[Array], Array]:
    exponents = [exponent.astype(np.int32) for exponent in exponents]
    top = functools.reduce(jnp.maximum, exponents)
    scales = [power_of_two(exponent - top) for exponent in exponents]
    return list(map(jnp.multiply, mantissas, scales)), top


def _sum(layer: Scaled, node: Array | None = None) -> Scaled:
    masses, top = children(layer, node)
    return Scaled(pairwise_sum(masses), top.astype(np.int16))
