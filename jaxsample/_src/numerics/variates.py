"""Turning 64 random bits into a bounded integer, a uniform or an exponential."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsample._src.backend.word_ops import as_word, mulhi


def scale_fraction(high: Array, low: Array, bound: ArrayLike) -> tuple[Array, Array, Array]:
    """The 64-bit fraction 0.high:low times `bound`: the whole part, then two fraction words.

    For random words the whole part is uniform below `bound`, to within 2**-64.
    """
    bound = as_word(bound)
    carried = mulhi(low, bound)
    middle = high * bound + carried
    return mulhi(high, bound) + (middle < carried).astype(np.uint32), middle, low * bound


def fraction_as_float(high: Array, low: Array) -> Array:
    """The fraction 0.high:low as a float32, with full relative precision down to 2**-40."""
    return (high.astype(np.float32) + low.astype(np.float32) * 2.0**-32) * 2.0**-32


def standard_exponential(high: Array, low: Array) -> Array:
    """A standard exponential that is positive, finite, and precise in both tails."""
    # The top bit picks a half of the distribution, and the rest is the distance from its end.
    tail = fraction_as_float(high & np.uint32(2**31 - 1), low | np.uint32(1))
    upper = high >= np.uint32(2**31)
    # XLA's log1p costs a second logarithm; near zero its series is as good.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail * (1 / 4 + tail * (1 / 5)))))
    return jnp.where(~upper & (tail < 1 / 16), series, -jnp.log(jnp.where(upper, tail, 1 - tail)))
