"""Samples that carry their log-probabilities, for the estimators."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _categorical, _race, _tree
from jaxsample._checks import BAD_INDEX, Fault, enforce, flag, worst
from jaxsample._inputs import read_count
from jaxsample._weights import Weights, read_weights


class Subset(NamedTuple):
    """k distinct values, in the order in which they were drawn without replacement.

    Attributes:
        values: `[*batch, k]` indices, or `[*batch, k, length]` sequences.
        log_probs: `[*batch, k]`, normalised and differentiable; -inf where masked.
        mask: False for slots past the support, whose values repeat the first.
        log_rest: `[*batch]`, the log of the probability that was not drawn.
        threshold: `[*batch]`, the largest Gumbel score that was not drawn.
    """

    values: Any
    log_probs: Any
    mask: Any
    log_rest: Any
    threshold: Any


class Beam(NamedTuple):
    """k distinct values that were chosen, not drawn. The fields are as in `Subset`."""

    values: Any
    log_probs: Any
    mask: Any
    log_rest: Any


class Draws(NamedTuple):
    """k independent draws, which may repeat. The fields are as in `Subset`."""

    values: Any
    log_probs: Any


def without_replacement(
    key: Array,
    k: int,
    *,
    weights: Any = None,
    logits: Any = None,
    allow_short: bool = False,
    check: bool = True,
) -> Subset:
    """Draw k distinct items from each row, in order (the Gumbel top-k trick).

    Args:
        key: A PRNG key, typed or raw.
        k: How many items to draw.
        weights: `[*batch, n]`, non-negative and of any scale.
        logits: `[*batch, n]`; `-inf` masks an item.
        allow_short: If fewer than k items can be drawn, mask the other slots rather than raise.
        check: Raise on bad values. Without it, a bad row has the index `iinfo(int32).max` and
            NaN log-probabilities.

    Examples:
        >>> subset = js.without_replacement(jax.random.key(0), 2, weights=[0, 4], allow_short=True)
        >>> subset.values, subset.mask
        (Array([1, 1], dtype=int32), Array([ True, False], dtype=bool))
    """
    rows, k = read_weights(weights, logits, deep=True), read_count(k, "k", 1)
    if not allow_short:
        _race.require_room(k, rows.size)
    locate = functools.partial(_race.locate, rows, k)
    return enforce(_without_replacement(key, rows, k, bool(allow_short)), check, locate)


def with_replacement(
    key: Array, k: int, *, weights: Any = None, logits: Any = None, check: bool = True
) -> Draws:
    """k independent draws from each row, with their log-probabilities, for `leave_one_out`."""
    rows = read_weights(weights, logits)
    return enforce(independent(key, rows, read_count(k, "k", 1)), check, rows.locate)


def whole_support(*, weights: Any = None, logits: Any = None, check: bool = True) -> Beam:
    """Every item of each row in turn, with zero weights masked, for `estimators.exact`."""
    rows = read_weights(weights, logits, deep=True)
    return enforce(_whole_support(rows), check, rows.locate)


@jax.jit(static_argnames="k")
def independent(key: Array, weights: Weights, k: int) -> tuple[Draws, Array]:
    indices, fault = _categorical.draw(key, weights, (k,))
    indices = jnp.moveaxis(indices, 0, -1)
    return Draws(indices, weights.log_probs(weights.peak(), indices)), fault


@jax.jit
def _whole_support(weights: Weights) -> tuple[Beam, Array]:
    tree = _tree.build(lax.stop_gradient(weights))
    indices = jnp.broadcast_to(lax.iota(np.int32, weights.size), weights.values.shape)
    mask = weights.log_mass(tree.peak[..., None])[0] != -np.inf
    return describe(weights, tree, indices, mask), worst(tree.faults())


@jax.jit(static_argnames=("k", "allow_short"))
def _without_replacement(
    key: Array, weights: Weights, k: int, allow_short: bool
) -> tuple[Subset, Array]:
    tree = _tree.build(lax.stop_gradient(weights))
    places = min(k + 1, weights.size)
    finish = _race.run(_bits.seed_of(key), tree, places)
    padding = [(0, 0)] * len(weights.batch_shape) + [(0, k + 1 - places)]
    scores = jnp.pad(finish.scores, padding, constant_values=-np.inf)
    mask = scores[..., :k] > -np.inf
    faults = tree.faults()
    if not allow_short:
        faults = jnp.maximum(faults, flag(~mask[..., -1], Fault.TOO_FEW))
    values, log_probs, mask, log_rest = describe(
        weights, tree, jnp.pad(finish.indices, padding)[..., :k], mask
    )
    bad = (faults != 0)[..., None]
    values, log_probs = jnp.where(bad, BAD_INDEX, values), jnp.where(bad, np.nan, log_probs)
    threshold = scores[..., k] - jnp.log(tree.total)
    return Subset(values, log_probs, mask | bad, log_rest, threshold), worst(faults)


def describe(weights: Weights, tree: _tree.Tree, indices: Array, mask: Array) -> Beam:
    """The log-probabilities of distinct indices, and of all the rest."""
    first = jnp.take_along_axis(indices, mask.argmax(axis=-1, keepdims=True), -1)
    indices = jnp.where(mask, indices, first)
    log_probs = jnp.where(mask, weights.log_probs(tree.peak, indices), -np.inf)
    # From the items that are left, because one minus the rest would cancel.
    coarse, fine = tree.weights.log_mass(tree.peak[..., None])
    left = jnp.put_along_axis(coarse + fine, indices, -np.inf, -1, inplace=False, mode="clip")
    return Beam(indices, log_probs, mask, jax.nn.logsumexp(left, axis=-1) - jnp.log(tree.total))
