"""Weighted indices with or without replacement, for `choice` and `torch_compat.multinomial`."""

import functools
import math

from jax import Array, lax

from jaxsample._src.algorithms.gumbel_top_k import (
    gumbel_top_k_indices,
    locate_distinct_fault,
    require_enough_items,
)
from jaxsample._src.algorithms.rejection import reject_repeats
from jaxsample._src.algorithms.tree_descent import build_tree
from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.meshes import last_axis_name
from jaxsample._src.backend.vmap_rules import map_rows
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Report, report_worst
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.sampling.categorical import draw_with_replacement
from jaxsample._src.sampling.subsets import without_replacement
from jaxsample._src.types import AnyArray


def must_avoid_repeats(count: int, replace: bool) -> bool:
    """Return whether the draws need a method without replacement. A single draw cannot repeat."""
    return not replace and count != 1


def draw_weighted(
    name: str,
    key: Array,
    weights: AnyArray,
    shape: tuple[int, ...],
    replace: bool,
    check: Check,
) -> Array:
    """Draw indices from `[*batch, n]` weights, for the public function `name`.

    The result is `[*batch, *shape]` if `must_avoid_repeats`, and otherwise `[*shape, *batch]`.
    Without the check, the slots that a row cannot fill hold `BAD_INDEX`.
    """
    count = math.prod(shape)
    if not must_avoid_repeats(count, replace):
        rows = read_weights(weights)
        return enforce(name, draw_with_replacement(key, rows, shape), check, rows.locate)
    rows = read_weights(weights, keeps_tiny=True)
    require_enough_items(count, rows.size)
    if count and last_axis_name(rows.values):
        # The items are split over devices, which `_draw_distinct` does not handle.
        subset = without_replacement(key, count, weights=weights, check=check)
        return subset.values.reshape(rows.batch_shape + shape)
    outcome = _draw_distinct(key, rows, shape)
    return enforce(name, outcome, check, functools.partial(locate_distinct_fault, rows, count))


@compiled("shape")
def _draw_distinct(key: Array, weights: Weights, shape: tuple[int, ...]) -> tuple[Array, Report]:
    """Draw `[*batch, *shape]` indices without replacement, in the order in which they were drawn.

    Gumbel top-k works for any row. For many draws that take a small part of the items, a platform
    may instead draw with replacement and reject the repeats.
    """
    seed, k = seed_of(key), math.prod(shape)
    max_draws_for_rejection = weights.size // tuning.MIN_ITEMS_PER_REJECTION_DRAW
    suits_rejection = tuning.MIN_DRAWS_FOR_REJECTION <= k <= max_draws_for_rejection

    def by_gumbel_top_k(row_number: Array, row: Weights) -> tuple[Array, Array]:
        return gumbel_top_k_indices(seed, row_number, build_tree(row), k)

    def draw_row(row_number: Array, row: Weights) -> tuple[Array, Array]:
        if not suits_rejection or row.is_log:
            return by_gumbel_top_k(row_number, row)
        by_rejection = functools.partial(reject_repeats, seed, k=k)
        return device_schedules.MANY_DISTINCT_DRAWS.run(
            row_number, row, reject_repeats=by_rejection, gumbel_top_k=by_gumbel_top_k
        )

    indices, faults = map_rows(draw_row, weights.batch_shape, lax.stop_gradient(weights))
    return indices.reshape(weights.batch_shape + shape), report_worst(faults)
