"""Monte Carlo averages of any values, with an estimator's weights."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.inputs.arrays import is_list_of_numbers, read_array
from jaxsample._src.inputs.weights import read_narrowed


def weighted_sum(xp: Any, weights: Any, values: Any) -> Any:
    """The sum over the sample axis, which is the last of `weights` and as far along in `values`."""
    if values.shape[: weights.ndim] != weights.shape:
        raise ValueError(f"values must start with shape {weights.shape}, got {values.shape}")
    spread = weights.reshape(*weights.shape, *[1] * (values.ndim - weights.ndim))
    return (spread * xp.where(spread != 0, values, 0)).sum(weights.ndim - 1)


@default_promotion()
def average(weights: Array, values: Any) -> Any:
    """The Monte Carlo estimate of each `[*batch, k, ...]` array in the pytree `values`."""

    def estimate(leaf: Any) -> Array:
        array = read_array(leaf)
        is_complex = array.dtype.kind == "c"
        return weighted_sum(
            jnp, weights, array if is_complex else read_narrowed(array, "values")[0]
        )

    return jax.tree.map(estimate, values, is_leaf=is_list_of_numbers)
