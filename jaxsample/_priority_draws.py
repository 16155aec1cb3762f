"""Independent and stratified draws from a `SumTree`'s layers of sums."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample import _bits, _tree, _wide
from jaxsample._bits import Purpose, Seed
from jaxsample._faults import BAD_INDEX, Fault, flag
from jaxsample._priority_layers import Scaled, children, on_one_scale
from jaxsample._schedule import settle
from jaxsample._tree import FANOUT
from jaxsample._wide import Wide


def draw_fault(sums: Sequence[Scaled]) -> Array:
    total = sums[-1].mantissa[0]
    return flag(total == 0, Fault.ZERO_WEIGHTS, flag(jnp.isnan(total), Fault.NAN_WEIGHT))


def draw(sums: Sequence[Scaled], seed: Seed, position: Wide, strata: int) -> Array:
    """A draw for each position. Each aligned run of `strata` positions is stratified."""
    node = jnp.zeros(position.low.shape, np.int32)
    if strata == 1:
        for height, layer in reversed(list(enumerate(sums[:-1]))):
            masses, _ = on_one_scale(*(_tree.children(part, (), node) for part in layer))
            words = _bits.words(seed, Purpose.TREE, *position, height)
            node = settle(node * FANOUT + _tree.choose(masses, words))
    else:
        width, _ = _wide.divide(_wide.from_int(2**62), _wide.widen(strata))
        noise = Wide(*_bits.words(seed, Purpose.STRATUM, *position)[:2])
        _, stratum = _wide.divide(position, _wide.widen(strata))
        point = _wide.add(_wide.times(width, stratum.low), _wide.upper_product(noise, width))
        node = descend_to(sums, point, _wide.times(width, strata))
    return jnp.where(draw_fault(sums) == 0, node, BAD_INDEX)


def descend_to(sums: Sequence[Scaled], point: Wide, span: Wide) -> Array:
    """The item that owns each point, when `range(span)` is shared out among the items in order."""
    node = jnp.zeros(point.low.shape, np.int32)
    for layer in reversed(sums[:-1]):
        masses, _ = children(layer, node)

        def fork(bit: int, left: Array, right: Array) -> Array:
            nonlocal point, span
            goes_right, point, span = _share_out(left, right, point, span)
            return goes_right

        node = settle(node * FANOUT + _tree.follow_forks([settle(mass) for mass in masses], fork))
    return node


def _share_out(left: Array, right: Array, point: Wide, span: Wide) -> tuple[Array, Wide, Wide]:
    """Which side owns the point, then the point and the span within that side."""
    # The lighter side is rounded and the heavier gets the rest, so both stay precise.
    lighter = _wide.from_float(
        _bits.unit(*span) * 2.0**64 * (jnp.minimum(left, right) / (left + right))
    )
    left_span = _wide.where(left < right, lighter, _wide.subtract(span, lighter))
    left_span = jax.tree.map(settle, left_span)
    goes_right = ~_wide.less(point, left_span)
    point = _wide.where(goes_right, _wide.subtract(point, left_span), point)
    span = _wide.where(goes_right, _wide.subtract(span, left_span), left_span)
    return jax.tree.map(settle, (goes_right, point, span))
