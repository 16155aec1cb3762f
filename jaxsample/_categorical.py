"""Draws with replacement from weights that are used once."""

import math
from typing import Any

import jax
from jax import Array, lax

from jaxsample import _alias, _bits, _tree, _urn
from jaxsample._checks import enforce, worst
from jaxsample._inputs import Shape, read_shape
from jaxsample._rows import map_rows
from jaxsample._weights import Weights, read_weights


def categorical(
    key: Array,
    *,
    weights: Any = None,
    logits: Any = None,
    sample_shape: Shape = (),
    check: bool = True,
) -> Array:
    """Draw indices from each row of `weights` or `logits`, with replacement.

    Item i is drawn with a probability within `1e-5 * p_i + 1e-15` of the true one, and a zero
    weight is never drawn. A few draws from n items cost O(n), plus O(log n) each; many cost
    O(n), plus O(1) each. To draw from the same weights again and again, build an `AliasTable`.

    Args:
        key: A PRNG key, typed or raw.
        weights: `[*batch, n]`, non-negative and of any scale.
        logits: `[*batch, n]`, unnormalised log-probabilities; `-inf` masks an item.
        sample_shape: The shape of the draws from each row.
        check: Raise on bad values. Without it, a bad row gives `iinfo(int32).max`.

    Returns:
        int32 indices of shape `[*sample_shape, *batch]`.

    Examples:
        >>> js.categorical(jax.random.key(0), weights=[[0, 5, 0], [0, 0, 1e-60]])
        Array([1, 2], dtype=int32)
    """
    rows = read_weights(weights, logits)
    indices, fault = draw(key, rows, read_shape(sample_shape, "sample_shape"))
    return enforce((indices, fault), check, rows.locate)


@jax.jit(static_argnames="sample_shape")
def draw(key: Array, weights: Weights, sample_shape: tuple[int, ...]) -> tuple[Array, Array]:
    tree = _tree.build(lax.stop_gradient(weights))
    if _urn.beats_tree(weights.size, math.prod(sample_shape)):
        indices = _alias.draw(key, _urn.build(tree), sample_shape)
    else:
        seed, draws = _bits.seed_of(key), _bits.counters(sample_shape)
        indices = map_rows(
            lambda number, row: _tree.draw(row, seed, (draws, number)),
            weights.batch_shape,
            tree,
            out_axis=len(sample_shape),
        )
    return indices, worst(tree.faults())
