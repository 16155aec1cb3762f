"""Sums of float32 numbers that keep what rounding takes from them."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`a + b`, and what rounding took from it (Knuth). The sum carries the whole derivative."""
    total = a + b
    # The barrier stops XLA from cancelling terms when one of them is a constant.
    rounded, a, b = lax.stop_gradient((total, a, b))
    rounded = lax.optimization_barrier(rounded)
    from_b = rounded - a
    error = (a - (rounded - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(rounded), error, 0)


class DoubleFloat(NamedTuple):
    """A float32, and what rounding took from it, such as the noise added to a logit of -1e9."""

    rounded: Array
    remainder: Array

    def plus(self, other: "DoubleFloat") -> "DoubleFloat":
        total, lost = two_sum(self.rounded, other.rounded)
        # The error of adding two masks such as -1e30 would swamp all else that the remainder holds.
        lost = jnp.where(jnp.minimum(abs(self.rounded), abs(other.rounded)) > 2.0**30, 0, lost)
        return DoubleFloat(total, lost + (self.remainder + other.remainder))

    def minus(self, other: "DoubleFloat") -> Array:
        return (self.rounded - other.rounded) + (self.remainder - other.remainder)

    def normalized(self, small: Array | float = 0.0) -> "DoubleFloat":
        """Plus `small`, with the first word the nearest float32, so that words compare in turn."""
        return DoubleFloat(*two_sum(self.rounded, self.remainder + small))

    def map(self, function: Callable[[Array], Array]) -> "DoubleFloat":
        return DoubleFloat(*map(function, self))

    def where(self, condition: Array) -> "DoubleFloat":
        """-inf elsewhere."""
        return DoubleFloat(
            jnp.where(condition, self.rounded, -np.inf), jnp.where(condition, self.remainder, 0)
        )
