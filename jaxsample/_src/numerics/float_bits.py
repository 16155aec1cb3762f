"""Exact operations on floats, through their bits, which also see subnormal numbers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def power_of_two(power: Array, dtype: Any = np.float32) -> Array:
    """Exactly `2.0**power`, or zero below the normal range."""
    info = np.finfo(dtype)
    return lax.bitcast_convert_type(jnp.maximum(power + (info.maxexp - 1), 0) << info.nmant, dtype)


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, np.dtype(f"int{8 * values.dtype.itemsize}"))


def is_negative(values: Array) -> Array:
    """Read from the bits, because XLA compares subnormals as zero. False for -0 and NaN."""
    bits = _bits(values)
    minus_infinity = np.array(-np.inf, values.dtype).view(bits.dtype)
    return (bits > np.iinfo(bits.dtype).min) & (bits <= minus_infinity)


def binary_exponent(values: Array) -> Array:
    """The binary exponent, kept to those whose power and its inverse are both normal."""
    info = np.finfo(values.dtype)
    return ((_bits(values) >> info.nmant) - (info.maxexp - 1)).clip(info.minexp, -info.minexp)


def divide_by_power_of_two(values: Array, exponent: Array) -> Array:
    """`values / 2**exponent`, with subnormals rebuilt from their bits, as XLA flushes them."""
    info = np.finfo(values.dtype)

    bits = _bits(values)
    rebuilt = bits.astype(values.dtype) * power_of_two(
        info.minexp - info.nmant - exponent, values.dtype
    )
    return jnp.where(
        (bits > 0) & (bits < 1 << info.nmant),
        rebuilt,
        values * power_of_two(-exponent, values.dtype),
    )
