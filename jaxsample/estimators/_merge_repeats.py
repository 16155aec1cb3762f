"""Merging the repeats in a sample, so that a costly function runs once for each value."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import take
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import BAD_INDEX, Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import read_data
from jaxsample._src.types import ArrayInput


@exportable
class Merged(NamedTuple):
    """The distinct values of a sample.

    Attributes:
        values: `[size, ...]`, the distinct values. Any slots left over repeat the first value.
        mask: `[size]`, False for the slots left over.
        inverse: `[k]`, the slot in `values` of each of the sample's values.
    """

    values: Array
    mask: Array
    inverse: Array

    def spread(self, results: Any) -> Any:
        """Expand each `[size, ...]` array of the pytree `results` to `[k, ...]`.

        Each of the k samples gets the result for its value. The gradients of repeats add up.
        """
        return jax.tree.map(lambda leaf: take(leaf, self.inverse, 0), results)

    def map(self, cost: Callable[[Array], Any]) -> Any:
        """Run `cost` once for each distinct value, in turn, and spread the results.

        Under `vmap`, `cost` also runs for the slots left over, so pass a small `size` to `merge`.
        """

        # JAX would cache the compiled code of an eager loop for ever. Code that is compiled for a
        # local function is freed together with that function.
        @jax.jit
        def map_distinct(mask: Array, values: Array) -> Any:
            shapes = jax.eval_shape(cost, values[0])

            def skip(value: Array) -> Any:
                return jax.tree.map(jnp.zeros_like, shapes)

            return lax.map(lambda slot: lax.cond(slot[0], cost, skip, slot[1]), (mask, values))

        return self.spread(map_distinct(self.mask, self.values))


def merge(values: ArrayInput, size: int | None = None, *, check: Check = True) -> Merged:
    """Merge the repeats among `[k, ...]` values, so that a cost need run only once for each.

    Args:
        values: A sample's values.
        size: A static bound on the number of distinct values; by default k.
        check: Raise if there are more distinct values than `size`. Without the check, the values
            that do not fit get NaN as their results, or `jnp.take`'s fill value for integers.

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
    return merged, report_worst(fault_where(count > size, Fault.TOO_MANY_DISTINCT))
