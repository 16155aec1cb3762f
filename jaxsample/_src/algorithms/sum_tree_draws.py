"""Independent and stratified draws from the sums that `sum_tree_layers` stores for a `SumTree`.

An independent draw descends the tree at random, as in `tree_descent`. For stratified draws, a range
of about 2**62 integers is divided among the items in order, in proportion to their masses. The
range is also cut into equal strata. Each draw picks a uniform point in its own stratum, and
descends to the item that owns that point.

At each fork, only the lighter side's part of the range is computed in floating point, and the
heavier side gets the rest by integer subtraction. So every point has exactly one owner, light items
keep their relative precision, and an item with no mass owns no point.

Each draw takes O(log n) time, with no set-up.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.algorithms.sum_tree_layers import Scaled, scaled_children, to_common_scale
from jaxsample._src.algorithms.tree_descent import (
    bisect_children,
    descend,
    gather_children,
    random_child_chooser,
)
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.checks.faults import BAD_INDEX, Fault, fault_where
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, random_words
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.numerics.variates import fraction_as_float


def priority_fault(sums: Sequence[Scaled]) -> Array:
    """The tree's fault code, which says whether it is all zero or holds a bad weight."""
    total = sums[-1].mantissa[0]
    return fault_where(
        total == 0, Fault.ZERO_WEIGHTS, fault_where(jnp.isnan(total), Fault.NAN_WEIGHT)
    )


def draw_by_priority(sums: Sequence[Scaled], seed: Seed, position: Wide, strata: int) -> Array:
    """Draw one item for each position, or `BAD_INDEX` if the tree has a fault.

    Position p draws from stratum `p % strata`, so each aligned group of `strata` positions is one
    stratified sample. With one stratum, the draws are independent.
    """
    if strata == 1:
        item = _draw_independently(sums, seed, position)
    else:
        width, _ = uint64.divide(uint64.from_int(2**62), uint64.from_word(strata))
        noise = Wide(*random_words(seed, Purpose.STRATUM, *position)[:2])
        _, stratum = uint64.divide(position, uint64.from_word(strata))
        start = uint64.multiply_by_word(width, stratum.low)
        point = uint64.add(start, uint64.multiply_high(noise, width))
        item = find_owner(sums, point, uint64.multiply_by_word(width, strata))
    return jnp.where(priority_fault(sums) == 0, item, BAD_INDEX)


def _draw_independently(sums: Sequence[Scaled], seed: Seed, position: Wide) -> Array:
    def child_masses(height: int, node: Array) -> list[Array]:
        mantissas, exponents = (gather_children(part, row=(), node=node) for part in sums[height])
        return to_common_scale(mantissas, exponents)[0]

    root = jnp.zeros(position.low.shape, np.int32)
    return descend(root, len(sums) - 1, child_masses, random_child_chooser(seed, position))


def find_owner(sums: Sequence[Scaled], point: Wide, span: Wide) -> Array:
    """The item that owns each point, when `range(span)` is divided among the items by mass."""

    def child_masses(height: int, node: Array) -> list[Array]:
        return [materialize(mass) for mass in scaled_children(sums[height], node)[0]]

    def goes_right(bit: int, left: Array, right: Array) -> Array:
        nonlocal point, span  # each fork narrows them to the side that it takes
        is_right, point, span = _split_span(left, right, point, span)
        return is_right

    root = jnp.zeros(point.low.shape, np.int32)
    return descend(
        root, len(sums) - 1, child_masses, lambda _, masses: bisect_children(masses, goes_right)
    )


def _split_span(left: Array, right: Array, point: Wide, span: Wide) -> tuple[Array, Wide, Wide]:
    """Divide `range(span)` between two masses, and find the side on which `point` lies.

    Return whether that is the right side, the point's offset within that side, and that side's
    span.
    """
    # The lighter side is rounded and the heavier gets the rest, so both stay precise.
    lighter = uint64.from_float(
        fraction_as_float(*span) * 2.0**64 * (jnp.minimum(left, right) / (left + right))
    )
    left_span = uint64.where(left < right, lighter, uint64.subtract(span, lighter))
    left_span = jax.tree.map(materialize, left_span)
    goes_right = ~uint64.less(point, left_span)
    point = uint64.where(goes_right, uint64.subtract(point, left_span), point)
    span = uint64.where(goes_right, uint64.subtract(span, left_span), left_span)
    return jax.tree.map(materialize, (goes_right, point, span))
