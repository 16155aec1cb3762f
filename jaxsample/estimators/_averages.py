"""Monte Carlo averages of any values, with an estimator's weights."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.inputs.arrays import is_list_of_numbers, read_array
from jaxsample._src.inputs.weights_and_logits import read_narrowed
from jaxsample._src.types import ArrayInput


def weighted_sum(xp: ModuleType, weights: Any, values: Any) -> Any:
    """The sum over k of `[*batch, k]` weights times `[*batch, k, ...]` values.

    `xp` is `jax.numpy` or `torch`, and the arrays belong to that library. A value whose weight is
    zero is ignored, even if it is NaN or infinite.
    """
    if values.shape[: weights.ndim] != weights.shape:
        raise ValueError(f"values must start with shape {weights.shape}, got {values.shape}")
    expanded = weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim))
    return (expanded * xp.where(expanded != 0, values, 0)).sum(weights.ndim - 1)


@default_promotion()
def average(weights: Array, values: Any) -> Any:
    """Estimate the expectation of each `[*batch, k, ...]` array in the pytree `values`.

    `weights` has the shape `[*batch, k]`, and usually comes from the function `weights`.
    """

    def estimate(leaf: ArrayInput) -> Array:
        array = read_array(leaf)
        is_complex = array.dtype.kind == "c"
        return weighted_sum(
            jnp, weights, array if is_complex else read_narrowed(array, "values")[0]
        )

    return jax.tree.map(estimate, values, is_leaf=is_list_of_numbers)
