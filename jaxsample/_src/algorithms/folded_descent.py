"""A few draws with replacement, by descending a tree whose levels are folds of the row.

To fold a row, cut it into up to 16 slices of length L and add them. Node j of the new level is then
the sum of the items j, j + L, j + 2L and so on. That reads memory in order, so any processor adds
whole vectors at a time. The new level is folded in turn, until it is short enough for one choice.

The forks are those of `tree_descent`, and are exact for the same reason. The two trees differ in
what is cheap. A fold is several times quicker to build, but a node's children lie far apart, so
each draw is slower.

Folding takes O(n) time, and each draw takes O(log n).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.tree_descent import bisect_children, draw_branch, pairwise_sum
from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.buffers import materialize, store
from jaxsample._src.backend.indexing import counters, gather_clipped
from jaxsample._src.backend.jax_export import planned_size
from jaxsample._src.backend.meshes import is_multi_device
from jaxsample._src.backend.vmap_rules import in_any_lane, map_rows
from jaxsample._src.checks.faults import BAD_INDEX
from jaxsample._src.numerics.philox import Purpose, Seed, random_words
from jaxsample._src.numerics.rescaled_weights import Weights, unscaled_mass
from jaxsample._src.numerics.variates import fraction_as_float

# Weights need no rescaling if the largest sum in their first fold lies within this factor of 1.
# Then no total overflows, and the subnormal weights, which XLA reads as zero, have no effect.
_SAFE_MAGNITUDE = 2.0**50


class Fold(NamedTuple):
    """How a level of `size` nodes is cut into slices of `length` nodes."""

    size: int
    length: int

    @property
    def slices(self) -> int:
        return math.ceil(self.size / self.length)

    @property
    def forks(self) -> int:
        return (self.slices - 1).bit_length()


class FoldedRows(NamedTuple):
    """Rows of weights, and the levels of sums above them."""

    weights: Weights
    row_max: Array  # [*batch], which scales the masses; 1 for weights that need no rescaling
    levels: list[Array]  # from the first fold up to the root's children; none for a short row


def plan_folds(size: int) -> list[Fold]:
    """The folds from a row of `size` items up to its root, which is a fold of length 1."""
    folds: list[Fold] = []
    while size > tuning.MAX_FOLD_SLICES:
        is_awkward = not folds and size in tuning.ROW_LENGTHS_WITH_FEWER_SLICES
        slices = tuning.FEWER_FOLD_SLICES if is_awkward else tuning.MAX_FOLD_SLICES
        vectors = math.ceil(size / (slices * tuning.FOLD_VECTOR_LENGTH))
        folds.append(Fold(size, vectors * tuning.FOLD_VECTOR_LENGTH))
        size = folds[-1].length
    return [*folds, Fold(size, 1)]


def draw_by_folding(seed: Seed, weights: Weights, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return `[*shape, *batch]` indices, with `BAD_INDEX` for a bad row, and each row's fault.

    `shape` must hold at least one draw.
    """
    rows = fold_rows(lax.stop_gradient(weights))
    draw = functools.partial(_descend if rows.levels else _choose_directly, seed, counters(shape))
    # An outcome is an item, or minus the fault of a bad row. One kernel can then compute both.
    outcomes = materialize(map_rows(draw, weights.batch_shape, rows, out_axis=len(shape)))
    faults = jnp.maximum(-outcomes[(0,) * len(shape)], 0)
    return jnp.where(outcomes < 0, BAD_INDEX, outcomes), faults


def fold_rows(weights: Weights) -> FoldedRows:
    """Build the levels above each row. A short row gets none, as one kernel can choose in it."""
    if weights.size <= tuning.MAX_UNFOLDED_LENGTH:
        return FoldedRows(weights, weights.row_max(), levels=[])
    first, *others, _root = plan_folds(weights.size)
    row_max_first = functools.partial(_fold_after_row_max, first)
    if (
        not weights.is_log
        and weights.values.dtype.kind not in "biu"
        and weights.size >= tuning.MIN_LENGTH_TO_SKIP_ROW_MAX
        and planned_size(weights.values.shape) >= tuning.MIN_ITEMS_TO_SKIP_ROW_MAX
        and not is_multi_device(weights)  # the devices would have to agree on a branch
    ):
        unscaled_first = functools.partial(_fold_unscaled_if_safe, first)
        row_max, level = device_schedules.FIRST_FOLD.run(
            weights, unscaled_first=unscaled_first, row_max_first=row_max_first
        )
    else:
        row_max, level = row_max_first(weights)
    levels = [level]
    for fold in others:
        levels.append(_sum_slices(fold, levels[-1]))
    return FoldedRows(weights, row_max, levels)


def _fold_after_row_max(fold: Fold, weights: Weights) -> tuple[Array, Array]:
    row_max = weights.row_max()
    return row_max, _fold_items(fold, weights, row_max)


def _fold_unscaled_if_safe(fold: Fold, weights: Weights) -> tuple[Array, Array]:
    """Read the weights once, and twice more only if some row turns out to need rescaling."""
    one = jnp.ones_like(jax.eval_shape(Weights.row_max, weights))
    level = _sum_slices(fold, weights.values, unscaled_mass)
    largest = level.max(axis=-1)
    # A row of zeros is also unsafe, because it might be a row of subnormals.
    is_safe = (largest > 1 / _SAFE_MAGNITUDE) & (largest < _SAFE_MAGNITUDE)

    def rescale_unsafe_rows() -> tuple[Array, Array]:
        row_max = jnp.where(is_safe, one, weights.row_max())
        return row_max, _fold_items(fold, weights, row_max)

    return lax.cond(in_any_lane(~is_safe.all()), rescale_unsafe_rows, lambda: (one, level))


def _fold_items(fold: Fold, weights: Weights, row_max: Array) -> Array:
    row_max = row_max[..., None]
    return _sum_slices(fold, weights.values, lambda values: weights.mass_of(values, row_max))


def _sum_slices(fold: Fold, level: Array, to_mass: Callable[[Array], Array] | None = None) -> Array:
    """Add the slices of `level`, of which the last may be short. Items need a `to_mass`."""
    # Padding a short slice would not vectorise. So it starts early, and counts the nodes that it
    # shares with the slice before as zero.
    last = fold.size - fold.length
    starts = [*range(0, last, fold.length), last]
    masses = [lax.slice_in_dim(level, start, start + fold.length, axis=-1) for start in starts]
    is_own = lax.iota(np.int32, fold.length) >= -fold.size % fold.length
    if to_mass:
        # Storing the mask nearly doubles the speed on logits with AVX-512, and wherever the overlap
        # is so small that LLVM would split it off the vectorised loop.
        masses, is_own = [to_mass(values) for values in masses], store(is_own)
    return store(pairwise_sum([*masses[:-1], jnp.where(is_own, masses[-1], 0)]))


def _choose_directly(
    seed: Seed, draw_numbers: Array, row_number: Array, folded: FoldedRows
) -> Array:
    row, row_max, _ = folded
    masses = [row.mass_of(value, row_max) for value in jnp.unstack(row.values)]

    def goes_right(bit: int, left: Array, right: Array) -> Array:
        # Three forks share their low word, as in `tree_descent.choose_child`.
        words = random_words(seed, Purpose.TREE, draw_numbers, row_number, bit // 3)
        return draw_branch(left, right, fraction_as_float(words[bit % 3], words[3]))

    item = jnp.broadcast_to(bisect_children(masses, goes_right), draw_numbers.shape)
    return _item_or_fault(item, row.faults(row_max, pairwise_sum(masses)))


def _descend(seed: Seed, draw_numbers: Array, row_number: Array, folded: FoldedRows) -> Array:
    row, row_max, levels = folded

    def numbered(count: int) -> Array:
        """The numbers below `count`, on a new first axis before those of the draws."""
        return lax.iota(np.int32, count).reshape(count, *[1] * draw_numbers.ndim)

    *folds, root = plan_folds(row.size)
    # All the uniforms come from one kernel, so that the generator is compiled only once.
    forks = numbered(sum(fold.forks for fold in (*folds, root)))
    high, low, _, _ = random_words(seed, Purpose.TREE, draw_numbers, row_number, forks)
    uniforms = iter(jnp.unstack(materialize(fraction_as_float(high, low))))

    def choose(masses: Array) -> Array:
        return bisect_children(
            jnp.unstack(masses), lambda _, left, right: draw_branch(left, right, next(uniforms))
        )

    node = choose(levels[-1])
    for height, fold in reversed(list(enumerate(folds))):
        node, last = materialize(node), fold.size - fold.length
        starts = numbered(fold.slices) * fold.length
        children = node + jnp.minimum(starts, last)
        masses = gather_clipped(levels[height - 1] if height else row.values, children)
        masses = masses if height else row.mass_of(masses, row_max)
        masses = jnp.where(children >= starts, masses, 0)  # see the overlap in `_sum_slices`
        # `materialize` might transpose the masses, and so visit every row once for each slice.
        node += jnp.minimum(choose(store(masses)) * fold.length, last)
    return _item_or_fault(node, row.faults(row_max, pairwise_sum(jnp.unstack(levels[-1]))))


def _item_or_fault(item: Array, fault: Array) -> Array:
    return jnp.where(fault == 0, item, -fault)
