"""Exact operations on floats, done on their bit patterns.

XLA's float arithmetic treats subnormal numbers as zero, but their bits can still be read.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

_BITS_OF_TWO = 2**30  # the float32 2.0, read as an integer


def power_of_two(power: Array, dtype: DTypeLike = np.float32) -> Array:
    """Return exactly `2.0**power`, or zero if that is below the normal range.

    `power` must be an integer as wide as `dtype`, since it is written into the exponent field.
    """
    info = np.finfo(dtype)
    return lax.bitcast_convert_type(jnp.maximum(power + (info.maxexp - 1), 0) << info.nmant, dtype)


def _as_signed_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, np.dtype(f"int{8 * values.dtype.itemsize}"))


def is_negative(values: Array) -> Array:
    """Return `values < 0`, even for subnormals, which XLA compares as zero."""
    bits = _as_signed_bits(values)
    minus_infinity = np.array(-np.inf, values.dtype).view(bits.dtype)
    # As a signed integer, -0 is the minimum. The negative numbers follow it, up to -inf, and the
    # NaNs come after them. So -0 and NaN both give False.
    return (bits > np.iinfo(bits.dtype).min) & (bits <= minus_infinity)


def binary_exponent(values: Array) -> Array:
    """Return `floor(log2(values))`, clipped so that `2**result` and `2**-result` are both normal.

    Zero, subnormals and negative numbers get the lowest exponent, which is -126 for float32.
    """
    info = np.finfo(values.dtype)
    return ((_as_signed_bits(values) >> info.nmant) - (info.maxexp - 1)).clip(
        info.minexp, -info.minexp
    )


def divide_by_power_of_two(values: Array, exponent: Array) -> Array:
    """Return `values / 2**exponent`, without first flushing positive subnormals to zero.

    A subnormal still gives zero unless `exponent` is small, which for float32 means -23 or less.
    """
    info = np.finfo(values.dtype)
    bits = _as_signed_bits(values)
    # A positive subnormal equals its bits, read as an integer, times 2**(minexp - nmant).
    rebuilt = bits.astype(values.dtype) * power_of_two(
        info.minexp - info.nmant - exponent, values.dtype
    )
    return jnp.where(
        (bits > 0) & (bits < (1 << info.nmant)),
        rebuilt,
        values * power_of_two(-exponent, values.dtype),
    )


def falling_negatives(count: int) -> Array:
    """Return up to 2**30 - 2**23 distinct negative float32 numbers, from the highest down.

    Counting in floats would repeat numbers past 2**24, so these count in their bits.
    """
    return -lax.bitcast_convert_type(lax.iota(np.int32, count) + _BITS_OF_TWO, np.float32)


def place_among_negatives(values: Array) -> Array:
    """Return the index in `falling_negatives` of each of its values."""
    return lax.bitcast_convert_type(-values, np.int32) - _BITS_OF_TWO
