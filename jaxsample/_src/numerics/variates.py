"""Turning 64 random bits into a bounded integer, a uniform or an exponential.

Each function reads two uint32 words, `high` and `low`, as the fraction `(high * 2**32 + low) /
2**64`. An integer comes from multiplying the fraction by a bound, and an exponential from inverting
the distribution function.

A float32 uniform has only 24 random bits, which cannot resolve a rare event. With 64 bits, each
integer's probability is right to within 2**-64, and a float keeps its full relative precision down
to 2**-40.

Nothing is rejected and drawn again, so each value costs a fixed number of operations.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample._src.backend.uint32_ops import as_word, mulhi


def scale_fraction(high: Array, low: Array, bound: ArrayLike) -> tuple[Array, Array, Array]:
    """Multiply the fraction by `bound`, and return the exact product as three words.

    They are the integer part, and the high and low words of the fractional part. For random words,
    each integer below `bound` has a probability within 2**-64 of `1 / bound`.
    """
    bound = as_word(bound)
    carried = mulhi(low, bound)
    middle = high * bound + carried
    return mulhi(high, bound) + (middle < carried).astype(np.uint32), middle, low * bound


def fraction_as_float(high: Array, low: Array) -> Array:
    """Return the fraction as a float32, with full relative precision down to 2**-40."""
    return (high.astype(np.float32) + low.astype(np.float32) * 2.0**-32) * 2.0**-32


def standard_exponential(high: Array, low: Array) -> Array:
    """Return a standard exponential that is positive, finite, and precise in both tails."""
    # The top bit chooses the upper or the lower half of the distribution. The other bits give the
    # probability in that half's tail, and setting the lowest one keeps it above zero. The result is
    # -log(tail) in the upper half, and -log(1 - tail) in the lower.
    tail = fraction_as_float(high & np.uint32(2**31 - 1), low | np.uint32(1))
    is_upper = high >= np.uint32(2**31)
    # For a small tail, `1 - tail` loses precision. XLA's log1p would cost a second logarithm, and
    # near zero the Taylor series of -log(1 - tail) is as precise.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail * (1 / 4 + tail * (1 / 5)))))
    return jnp.where(
        ~is_upper & (tail < 1 / 16), series, -jnp.log(jnp.where(is_upper, tail, 1 - tail))
    )
