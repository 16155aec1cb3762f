"""Unsigned 64-bit integers as pairs of 32-bit words, which need no x64 mode."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.backend.export import exportable
from jaxsample._src.backend.meshes import tree_varying_like
from jaxsample._src.backend.word_ops import as_word, mulhi, word_primitive


@exportable
class Wide(NamedTuple):
    """`high * 2**32 + low`, in two uint32 arrays. Arithmetic on it wraps at 2**64."""

    high: Any
    low: Any


def from_int(value: int) -> Wide:
    return Wide(*map(np.uint32, divmod(value, 2**32)))


def from_ints(values: list[int] | np.ndarray) -> Wide:
    array = np.array(values, np.uint64)
    return Wide((array >> 32).astype(np.uint32), array.astype(np.uint32))


def to_int(value: Wide) -> int:
    return int(value.high) << 32 | int(value.low)


def from_word(value: ArrayLike) -> Wide:
    low = as_word(value)
    return Wide(jnp.zeros_like(low), low)


def from_float(value: Array) -> Wide:
    """The whole part of a non-negative float32 below 2**64."""
    high = jnp.floor(value * 2.0**-32)
    return Wide(high.astype(np.uint32), (value - high * 2.0**32).astype(np.uint32))


def where(condition: Array, a: Wide, b: Wide) -> Wide:
    return Wide(jnp.where(condition, a.high, b.high), jnp.where(condition, a.low, b.low))


def saturate(value: Wide) -> Array:
    """The value as one word, or the largest word."""
    return jnp.where(value.high > 0, np.uint32(2**32 - 1), value.low)


def less(a: Wide, b: Wide) -> Array:
    return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low))


def add(a: Wide, b: Wide) -> Wide:
    low = jnp.add(a.low, b.low)
    return Wide(as_word(low < a.low) + a.high + b.high, low)


def subtract(a: Wide, b: Wide) -> Wide:
    return Wide(jnp.subtract(a.high, b.high) - as_word(a.low < b.low), jnp.subtract(a.low, b.low))


def multiply_words(a: ArrayLike, b: ArrayLike) -> Wide:
    """The whole product of two words."""
    return Wide(mulhi(a, b), as_word(a) * as_word(b))


def multiply_by_word(a: Wide, b: ArrayLike) -> Wide:
    high, low = multiply_words(a.low, b)
    return Wide(high + a.high * as_word(b), low)


def expand_range(value: Wide, count: int) -> Wide:
    """`value * count + range(count)`, along a new last axis."""
    high, low = multiply_by_word(value, count)
    return add(Wide(high[..., None], low[..., None]), from_word(lax.iota(np.uint32, count)))


def multiply_low(a: Wide, b: Wide) -> Wide:
    """`a * b % 2**64`."""
    high, low = multiply_by_word(a, b.low)
    return Wide(high + a.low * b.high, low)


def multiply_high(a: Wide, b: Wide) -> Wide:
    """`a * b // 2**64`. For a random `a` this is uniform below `b`, to within 2**-64."""
    first = add(multiply_words(a.high, b.low), from_word(mulhi(a.low, b.low)))
    second = add(multiply_words(a.low, b.high), from_word(first.low))
    return add(add(multiply_words(a.high, b.high), from_word(first.high)), from_word(second.high))


def divide(value: Wide, divisor: Wide) -> tuple[Wide, Wide]:
    """`divmod`."""
    parts = _divide(*value, *divisor)
    return Wide(*parts[:2]), Wide(*parts[2:])


def _long_division(*parts: Array) -> tuple[Array, ...]:
    """One step for each bit of the largest quotient."""
    value, divisor = Wide(*parts[:2]), Wide(*parts[2:])
    spare_bits = bit_length(value).astype(np.int32) - bit_length(divisor).astype(np.int32)

    def next_bit(state: tuple[Array, Wide, Wide]) -> tuple[Array, Wide, Wide]:
        bit, quotient, rest = state
        part = shift_left(divisor, as_word(bit))
        fits = (bit <= spare_bits) & ~less(rest, part)
        quotient = add(add(quotient, quotient), from_word(fits))
        return bit - 1, quotient, where(fits, subtract(rest, part), rest)

    start = spare_bits.max(initial=-1), jax.tree.map(jnp.zeros_like, value), value
    _, quotient, rest = lax.while_loop(lambda state: state[0] >= 0, next_bit, start)
    return *quotient, *rest


def _divide_natively(*parts: Array) -> tuple[Array, ...]:
    value, divisor = parts[0] << 32 | parts[1], parts[2] << 32 | parts[3]
    quotient = lax.div(value, divisor)
    rest = value - quotient * divisor
    return quotient >> 32, quotient, rest >> 32, rest


_divide = word_primitive(_long_division, _divide_natively, results=4)


def reciprocal(value: Wide) -> Wide:
    """`(2**127 - 1) // value`, for a value of at least 2**63."""

    def next_bit(_: Array, state: tuple[Wide, Wide]) -> tuple[Wide, Wide]:
        quotient, rest = state
        doubled = add(add(rest, rest), from_word(1))
        fits = (rest.high >= np.uint32(2**31)) | ~less(doubled, value)
        rest = where(fits, subtract(doubled, value), doubled)
        return add(add(quotient, quotient), from_word(fits)), rest

    start = from_word(0), from_int(2**63 - 1)
    return lax.fori_loop(0, 64, next_bit, tree_varying_like(start, value))[0]


def bit_length(value: Wide) -> Array:
    return jnp.where(value.high > 0, 64 - lax.clz(value.high), 32 - lax.clz(value.low))


def split_bits(value: Wide, bits: Array) -> tuple[Array, Array]:
    """`divmod(value, 2**bits)` for `bits` below 32, where the quotient fits in a word."""
    return value.high << 32 - bits | value.low >> bits, value.low & (np.uint32(1) << bits) - 1


def join_bits(upper: Array, lower: Array, bits: Array) -> Wide:
    """The inverse of `split_bits`."""
    return Wide(upper >> 32 - bits, upper << bits | lower)


def shift_left(value: Wide, bits: Array) -> Wide:
    # XLA gives zero for a shift past the word, which the wrapped differences rely on.
    high = value.high << bits | value.low >> 32 - bits | value.low << bits - 32
    return Wide(high, value.low << bits)
