"""Unsigned 64-bit integers as pairs of 32-bit words, which need no x64 mode."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._bits import as_word


class Wide(NamedTuple):
    high: Array
    low: Array


def widen(value: ArrayLike) -> Wide:
    low = as_word(value)
    return Wide(jnp.zeros_like(low), low)


def bit_length(value: Wide) -> Array:
    return jnp.where(value.high > 0, 64 - lax.clz(value.high), 32 - lax.clz(value.low))


def split_bits(value: Wide, bits: Array) -> tuple[Array, Array]:
    """`divmod(value, 2**bits)` for `bits` below 32, where the quotient fits in a word."""
    return value.high << 32 - bits | value.low >> bits, value.low & (np.uint32(1) << bits) - 1


def join_bits(upper: Array, lower: Array, bits: Array) -> Wide:
    """The inverse of `split_bits`."""
    return Wide(upper >> 32 - bits, upper << bits | lower)
