"""Averages, merged samples and gradient statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._checks import Check, enforce
from jaxsample._export import exportable
from jaxsample._faults import BAD_INDEX, Fault, Report, flag, worst
from jaxsample._inputs import (
    is_list_of_numbers,
    read_array,
    read_count,
    read_data,
    take,
)
from jaxsample._mesh import compiled, usual_promotion
from jaxsample._reading import read_narrowed


def weighted_sum(xp: Any, weights: Any, values: Any) -> Any:
    """The sum over the sample axis, which is the last of `weights` and as far along in `values`."""
    if values.shape[: weights.ndim] != weights.shape:
        raise ValueError(f"values must start with shape {weights.shape}, got {values.shape}")
    spread = weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim))
    return (spread * xp.where(spread != 0, values, 0)).sum(weights.ndim - 1)


@usual_promotion()
def average(weights: Array, values: Any) -> Any:
    """The Monte Carlo estimate of each `[*batch, k, ...]` array in the pytree `values`."""

    def estimate(leaf: Any) -> Array:
        array = read_array(leaf)
        is_complex = array.dtype.kind == "c"
        return weighted_sum(
            jnp, weights, array if is_complex else read_narrowed(array, "values")[0]
        )

    return jax.tree.map(estimate, values, is_leaf=is_list_of_numbers)


@exportable
class Merged(NamedTuple):
    """The distinct values of a sample.

    Attributes:
        values: `[size, ...]`. Slots past the distinct values repeat the first.
        mask: False for those slots.
        inverse: `[k]`, where each of the sample's values went.
    """

    values: Array
    mask: Array
    inverse: Array

    def spread(self, results: Any) -> Any:
        """Give each of the k samples its value's row of `results`. Gradients add up."""
        return jax.tree.map(lambda leaf: take(leaf, self.inverse, 0), results)

    def map(self, cost: Callable[[Array], Any]) -> Any:
        """Run `cost` once for each distinct value, in turn, and spread the results.

        Under `vmap` every slot runs, so there pass `size` to `merge`.
        """

        # A loop that ran eagerly would be kept for ever. This function's code is freed with it.
        @jax.jit
        def run(mask: Array, values: Array) -> Any:
            shapes = jax.eval_shape(cost, values[0])

            def skip(value: Array) -> Any:
                return jax.tree.map(jnp.zeros_like, shapes)

            return lax.map(lambda slot: lax.cond(slot[0], cost, skip, slot[1]), (mask, values))

        return self.spread(run(self.mask, self.values))


def merge(values: Any, size: int | None = None, *, check: Check = True) -> Merged:
    """Merge the repeats among `[k, ...]` values, so that a cost need run only once for each.

    Args:
        values: A sample's values.
        size: A static bound on the number of distinct values; by default k.
        check: Raise if there are more. Without it, the others' results are NaN.

    Examples:
        >>> merged = js.estimators.merge([3, 1, 3, 3], size=2)
        >>> merged.spread(10 * merged.values)
        Array([30, 10, 30, 30], dtype=int32)
    """
    values = read_data(values, "values")
    size = read_count(len(values) if size is None else size, "size", 1)
    return enforce("estimators.merge", _merge(values, size), check)


@compiled("size")
def _merge(values: Array, size: int) -> tuple[Merged, Report]:
    distinct, inverse = jnp.unique(values, return_inverse=True, axis=0, size=size)
    inverse = inverse.ravel().astype(np.int32)
    count = inverse.max() + 1
    mask = lax.iota(np.int32, size) < count
    merged = Merged(distinct, mask, jnp.where(inverse < size, inverse, BAD_INDEX))
    return merged, worst(flag(count > size, Fault.TOO_MANY_DISTINCT))


@exportable
class Moments(NamedTuple):
    """The mean and the unbiased sample variance of each entry of a gradient."""

    mean: Any
    variance: Any


@usual_promotion()
def gradient_moments(
    key: Array,
    surrogate: Callable[[Array, Any], Array],
    params: Any,
    num_keys: int,
    *,
    batch_size: int = 256,
) -> Moments:
    """The gradient of `surrogate(key, params)` over many keys, to compare estimators.

    Keys are mapped `batch_size` at a time, so memory is that many gradients. Each call traces
    and compiles `surrogate` anew; to call this often, put it inside `jax.jit`.
    """
    count = read_count(num_keys, "num_keys", 2)
    size = min(read_count(batch_size, "batch_size", 1), count)
    gradient = jax.grad(surrogate, argnums=1)

    def add_batch(totals: Moments, seen: Array) -> tuple[Moments, None]:
        numbers = seen + jnp.arange(size)
        gradients = jax.vmap(lambda n: gradient(jax.random.fold_in(key, n), params))(numbers)
        is_new = numbers < count
        new = is_new.sum()
        share = new / (seen + new)
        mean = average(is_new / new, gradients)
        squares = jax.tree.map(lambda each, centre: (each - centre) ** 2, gradients, mean)
        # Chan's update: the spread within the batch, plus that between its mean and the old one.
        gap = jax.tree.map(jnp.subtract, mean, totals.mean)
        within = average(is_new / (count - 1), squares)
        growth = Moments(
            jax.tree.map(lambda gap: gap * share, gap),
            jax.tree.map(lambda a, gap: a + gap**2 * (seen * share / (count - 1)), within, gap),
        )
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), totals, growth), None

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.result_type(x, np.float32)), params)
    # A loop that ran eagerly would be kept for ever. This function's code is freed with it.
    run = jax.jit(lambda start: lax.scan(add_batch, start, jnp.arange(0, count, size))[0])
    return run(Moments(zeros, zeros))
