"""Double-float arithmetic, which holds a number as the sum of two float32 values.

The first value is the number after rounding, and the second is the rounding error. This lets a
small term survive beside a huge one without x64 mode, such as Gumbel noise that is added to a logit
of -1e9.

Knuth's two-sum finds the rounding error of an addition exactly. The errors themselves are then
added in ordinary float32.

A two-sum takes six additions and subtractions.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return `a + b` and its rounding error, by Knuth's two-sum.

    The sum carries the whole derivative, and the error has none. If the sum is not finite, the
    error is zero.
    """
    total = a + b
    rounded, a, b = lax.stop_gradient((total, a, b))
    # The barrier stops XLA from cancelling terms when one of them is a constant.
    rounded = lax.optimization_barrier(rounded)
    from_b = rounded - a
    error = (a - (rounded - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(rounded), error, 0)


class DoubleFloat(NamedTuple):
    """The number `rounded + remainder`, where `remainder` holds what rounding would lose."""

    rounded: Array
    remainder: Array

    def plus(self, other: "DoubleFloat") -> "DoubleFloat":
        """Return the sum, which is not normalized."""
        total, error = two_sum(self.rounded, other.rounded)
        # When both terms are huge, as with two logits masked by -1e30, the rounding error is huge
        # too. It is dropped, because it would swamp everything else in the remainder.
        error = jnp.where(jnp.minimum(abs(self.rounded), abs(other.rounded)) > 2.0**30, 0, error)
        return DoubleFloat(total, error + (self.remainder + other.remainder))

    def minus(self, other: "DoubleFloat") -> Array:
        """Return the difference as a single float32."""
        return (self.rounded - other.rounded) + (self.remainder - other.remainder)

    def normalized(self, small: Array | float = 0.0) -> "DoubleFloat":
        """Add `small`, and make `rounded` the float32 that is nearest to the result.

        Normalized numbers can be ordered by comparing `rounded` first, and then `remainder`.
        """
        return DoubleFloat(*two_sum(self.rounded, self.remainder + small))

    def map(self, function: Callable[[Array], Array]) -> "DoubleFloat":
        """Apply `function`, such as a slice or a gather, to both parts."""
        return DoubleFloat(*map(function, self))

    def where(self, condition: Array) -> "DoubleFloat":
        """Keep the numbers where `condition` holds, and replace the others with -inf."""
        return DoubleFloat(
            jnp.where(condition, self.rounded, -np.inf), jnp.where(condition, self.remainder, 0)
        )
