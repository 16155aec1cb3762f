"""`choice`, which takes the arguments of `jax.random.choice` and draws with exact probabilities."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from jaxsample._src.algorithms.gumbel_top_k import require_enough_items
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, take
from jaxsample._src.backend.jax_export import is_symbolic
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import BAD_INDEX, Report, report_worst
from jaxsample._src.inputs.arguments import read_count, read_flag, read_shape
from jaxsample._src.inputs.arrays import read_array
from jaxsample._src.numerics.philox import Purpose, random_words, seed_of
from jaxsample._src.numerics.variates import scale_fraction
from jaxsample._src.sampling.method_selection import draw_weighted
from jaxsample._src.sampling.permutation import (
    permutation_prefix,
    prefix_for_traced_size,
    read_items,
    read_size,
    size_faults,
)
from jaxsample._src.types import AnyArray, ArrayInput, Shape


def choice(
    key: Array,
    a: ArrayInput,
    shape: Shape = (),
    replace: bool = True,
    p: ArrayInput | None = None,
    axis: int = 0,
    *,
    check: Check = True,
) -> Array:
    """Draw from `range(a)`, or from the array `a` along `axis`.

    Without `p`, k draws cost O(k), with or without replacement. With `p` and no replacement, the
    items come in the order in which successive draws would give them (Efraimidis and Spirakis,
    2006), and asking for more items than have non-zero weight is an error.

    Args:
        key: A PRNG key, typed or raw.
        a: A number of items, or an array of them. Without `p` the number may be traced, as for
            a buffer that is filling.
        shape: The shape of the draws, which takes the place of `axis`.
        replace: Whether an item may be drawn again.
        p: A weight for each item, of any scale. By default all are equal.
        axis: The axis of `a` to draw along.
        check: Raise on bad weights, or a traced number that is too small. Without it, a failed
            draw has index `iinfo(int32).max`.

    Examples:
        >>> js.choice(jax.random.key(0), 4, 2, replace=False, p=[0, 1, 0, 1e-60])
        Array([1, 3], dtype=int32)
    """
    shape, replace = read_shape(shape, "shape"), read_flag(replace, "replace")
    items = None if is_symbolic(a) else read_array(a)
    if items is None or not items.ndim:
        if p is None:
            return _unweighted_indices(key, read_size(a, "a", shape), shape, replace, check)
        if isinstance(a, jax.core.Tracer):
            raise TypeError("with p, pass a=len(p), and give unused items a weight of zero")
        return _weighted_indices(key, read_count(a, "a"), shape, replace, p, check)
    axis = normalize_axis_index(axis, items.ndim)
    items, size = read_items(items, "a", axis)
    if p is None:
        return take(items, _unweighted_indices(key, size, shape, replace, check), axis)
    return take(items, _weighted_indices(key, size, shape, replace, p, check), axis)


def _require_large_enough_population(size: int, shape: tuple[int, ...], replace: bool) -> None:
    count = math.prod(shape)
    if count != 0 and not size:
        raise ValueError("cannot draw from an empty population")
    if not replace:
        require_enough_items(count, size)


def _unweighted_indices(
    key: Array, size: int | AnyArray, shape: tuple[int, ...], replace: bool, check: Check
) -> Array:
    """Draw uniformly from `range(size)`, where `size` comes from `read_size` or `read_items`.

    Draws without replacement are the first entries of a random permutation.
    """
    draw_for_traced_size = _uniform_with_replacement if replace else prefix_for_traced_size
    # A traced or symbolic size can be checked only when the program runs.
    if isinstance(size, Array) or is_symbolic(size, *shape):
        return enforce("choice", draw_for_traced_size(key, jnp.asarray(size), shape), check)
    _require_large_enough_population(int(size), shape, replace)
    if isinstance(size, int) and not replace:
        return permutation_prefix(key, size, shape)
    return draw_for_traced_size(key, np.int32(size), shape)[0]  # the size is already checked


def _weighted_indices(
    key: Array, size: int, shape: tuple[int, ...], replace: bool, p: ArrayInput, check: Check
) -> Array:
    _require_large_enough_population(size, shape, replace)
    if (weights := read_array(p)).shape != (size,):
        raise ValueError(f"p must have shape ({size},), got {weights.shape}")
    return draw_weighted("choice", key, weights, shape, replace, check)


@compiled("shape")
def _uniform_with_replacement(
    key: Array, size: Array, shape: tuple[int, ...]
) -> tuple[Array, Report]:
    items_needed = int(0 not in shape)  # one item is enough, and an empty draw needs none
    faults = size_faults(size, items_needed)
    high, low, _, _ = random_words(seed_of(key), Purpose.UNIFORM, counters(shape))
    indices = scale_fraction(high, low, size)[0].astype(np.int32)
    return materialize(jnp.where(faults == 0, indices, BAD_INDEX)), report_worst(faults)
