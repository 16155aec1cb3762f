"""Samples that carry their log-probabilities, which the gradient estimators need.

The fields of `Subset`, `Beam` and `Draws` are typed `Any` because `torch_compat` fills the same
classes with tensors.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.gumbel_top_k import (
    TopScores,
    gumbel_top_k,
    locate_distinct_fault,
    require_enough_items,
)
from jaxsample._src.algorithms.sharded_rows import RowShard, on_each_shard
from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import MAX_DRAWS
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.meshes import last_axis_name
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import BAD_INDEX, Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arguments import read_count, read_flag
from jaxsample._src.inputs.weights_and_logits import read_weights
from jaxsample._src.numerics.philox import seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.sampling.categorical import draw_from_trees
from jaxsample._src.types import ArrayInput, AxisName


@exportable
class Subset(NamedTuple):
    """k distinct values, in the order in which they were drawn without replacement.

    Attributes:
        values: `[*batch, k]` indices, or `[*batch, k, length]` sequences.
        log_probs: `[*batch, k]`, normalised and differentiable; -inf where masked.
        mask: False for the slots that are left when fewer than k values can be drawn. Those slots
            repeat the first value.
        log_rest: `[*batch]`, the log of the total probability of the values that were not drawn.
        threshold: `[*batch]`, the largest Gumbel score (log-probability plus Gumbel noise) among
            the values that were not drawn.
    """

    values: Any
    log_probs: Any
    mask: Any
    log_rest: Any
    threshold: Any


@exportable
class Beam(NamedTuple):
    """k distinct values that were chosen without randomness. The fields are as in `Subset`."""

    values: Any
    log_probs: Any
    mask: Any
    log_rest: Any


@exportable
class Draws(NamedTuple):
    """k independent draws, which may repeat. The fields are as in `Subset`."""

    values: Any
    log_probs: Any


def without_replacement(
    key: Array,
    k: int,
    *,
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    allow_short: bool = False,
    axis_name: AxisName | None = None,
    check: Check = True,
) -> Subset:
    """Draw k distinct items from each row, in order (the Gumbel top-k trick).

    Args:
        key: A PRNG key, typed or raw.
        k: How many items to draw.
        weights: `[*batch, n]`, non-negative and of any scale.
        logits: `[*batch, n]`; `-inf` masks an item.
        allow_short: If fewer than k items can be drawn, mask the other slots rather than raise.
        axis_name: The mesh axis along which the items are split, as in `categorical`.
        check: Raise on bad values. Without it, a bad row has the index `iinfo(int32).max` and
            NaN log-probabilities.

    Examples:
        >>> subset = js.without_replacement(jax.random.key(0), 2, weights=[0, 4], allow_short=True)
        >>> subset.values, subset.mask
        (Array([1, 1], dtype=int32), Array([ True, False], dtype=bool))
    """
    rows = read_weights(weights, logits, keeps_tiny=True, axis_name=axis_name)
    k = read_count(k, "k", 1)
    axis = axis_name or last_axis_name(rows.values)
    outcome = _without_replacement(key, rows, k, read_flag(allow_short, "allow_short"), axis)
    return enforce(
        "without_replacement", outcome, check, functools.partial(locate_distinct_fault, rows, k)
    )


def with_replacement(
    key: Array,
    k: int,
    *,
    weights: ArrayInput | None = None,
    logits: ArrayInput | None = None,
    check: Check = True,
) -> Draws:
    """Make k independent draws from each row, with their log-probabilities.

    The result is what `estimators.leave_one_out` takes.
    """
    rows = read_weights(weights, logits)
    outcome = _with_replacement(key, rows, read_count(k, "k", 1, MAX_DRAWS))
    return enforce("with_replacement", outcome, check, rows.locate)


def whole_support(
    *, weights: ArrayInput | None = None, logits: ArrayInput | None = None, check: Check = True
) -> Beam:
    """List every item of each row in order, with zero weights masked, for `estimators.exact`."""
    rows = read_weights(weights, logits, keeps_tiny=True)
    return enforce("whole_support", _whole_support(rows), check, rows.locate)


@compiled("k")
def _with_replacement(key: Array, weights: Weights, k: int) -> tuple[Draws, Report]:
    tree = build_tree(weights)
    return draw_with_log_probs(key, weights, tree, k), report_worst(tree.faults())


def draw_with_log_probs(key: Array, weights: Weights, tree: WeightTree, k: int) -> Draws:
    """Make `[*batch, k]` independent draws from `tree`, which must be built from `weights`.

    A tree carries no gradient, so the log-probabilities are differentiated through `weights`.
    """
    indices = jnp.moveaxis(draw_from_trees(key, tree, (k,)), 0, -1)
    return Draws(indices, tree.log_probs(weights, indices))


@compiled()
def _whole_support(weights: Weights) -> tuple[Beam, Report]:
    tree = build_tree(weights)
    indices = jnp.broadcast_to(lax.iota(np.int32, weights.size), weights.values.shape)
    # The mask is read from the logarithms, because the mass of a tiny weight may underflow to zero.
    mask = weights.log_mass(tree.row_max[..., None])[0] != -np.inf
    log_probs = jnp.where(mask, tree.log_probs(weights), -np.inf)
    support = Beam(_fill_masked(indices, mask), log_probs, mask, jnp.full_like(tree.total, -np.inf))
    return _mark_bad_rows(support, tree.faults()), report_worst(tree.faults())


@compiled("k", "allow_short", "axis")
def _without_replacement(
    key: Array, weights: Weights, k: int, allow_short: bool, axis: AxisName | None
) -> tuple[Subset, Report]:
    """Draw a `Subset` by Gumbel top-k. `axis` is the mesh axis that splits the items, if any.

    It ranks k + 1 items, because the score of the last one gives the subset's threshold.
    """

    def draw_whole_rows(key: Array, weights: Weights) -> tuple[Subset, Report]:
        tree = build_tree(weights)
        top = gumbel_top_k(seed_of(key), tree, min(k + 1, weights.size))
        return to_subset(weights, tree, top)

    def draw_sharded_rows(key: Array, weights: Weights) -> tuple[Subset, Report]:
        assert axis is not None
        shard = RowShard.of(weights, axis)
        return to_subset(weights, shard, shard.gumbel_top_k(key, k + 1))

    def to_subset(
        weights: Weights, rows: WeightTree | RowShard, top: TopScores
    ) -> tuple[Subset, Report]:
        ranked_count = top.scores.shape[-1]
        if not allow_short:
            require_enough_items(k, ranked_count)
        # A row of fewer than k + 1 items is padded with scores of -inf, as if with zero weights.
        padding = [(0, 0)] * len(weights.batch_shape) + [(0, k + 1 - ranked_count)]
        scores = jnp.pad(top.scores, padding, constant_values=-np.inf)
        mask, faults = scores[..., :k] > -np.inf, rows.faults()
        if not allow_short:
            faults = jnp.maximum(faults, fault_where(~mask[..., -1], Fault.TOO_FEW))
        indices = jnp.pad(top.indices, padding)[..., :k]
        drawn = _mark_bad_rows(attach_log_probs(weights, rows, indices, mask), faults)
        threshold = scores[..., k] - jnp.log(rows.total)
        return Subset(*drawn, threshold), report_worst(faults)

    if axis is None:
        return draw_whole_rows(key, weights)
    return on_each_shard(draw_sharded_rows, key, weights, axis)


def attach_log_probs(
    weights: Weights, rows: WeightTree | RowShard, indices: Array, mask: Array
) -> Beam:
    """Return a `Beam` of distinct `[*batch, k]` indices, of which `mask` marks the real ones.

    `rows` must be built from `weights`, through which the log-probabilities are differentiated.
    """
    indices = _fill_masked(indices, mask)
    log_probs = jnp.where(mask, rows.log_probs(weights, indices), -np.inf)
    log_rest = rows.log_mass_without(indices) - jnp.log(rows.total)
    return Beam(indices, log_probs, mask, log_rest)


def _mark_bad_rows(rows: Beam, faults: Array) -> Beam:
    """Give each row that has a fault `BAD_INDEX` and NaN, unmasked so that they are not hidden."""
    bad = (faults != 0)[..., None]
    values = jnp.where(bad, BAD_INDEX, rows.values)
    log_probs = jnp.where(bad, np.nan, rows.log_probs)
    return Beam(values, log_probs, rows.mask | bad, rows.log_rest)


def _fill_masked(indices: Array, mask: Array) -> Array:
    """Replace each index where `mask` is False with the first one in its row where it is True."""
    first_valid = jnp.take_along_axis(indices, mask.argmax(axis=-1, keepdims=True), -1)
    return jnp.where(mask, indices, first_valid)
