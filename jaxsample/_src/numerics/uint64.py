"""Unsigned 64-bit integers as pairs of 32-bit words, so that they work with x64 mode off.

Throughout, a word is a uint32. The arithmetic is exact and elementwise. On a device with no 64-bit
integers, `reciprocal` and `divide` use binary long division, which takes up to 64 steps. Every
other operation takes a few operations on words.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.backend.uint32_ops import as_word, mulhi, word_primitive


@exportable
class Wide(NamedTuple):
    """The integer `high * 2**32 + low`, as two uint32 arrays. Arithmetic on it wraps at 2**64."""

    # Each word may be a JAX array, a NumPy array or a NumPy scalar.
    high: Any
    low: Any


def from_int(value: int) -> Wide:
    return Wide(*map(np.uint32, divmod(value, 2**32)))


def from_ints(values: list[int] | np.ndarray) -> Wide:
    array = np.array(values, np.uint64)
    return Wide((array >> 32).astype(np.uint32), array.astype(np.uint32))


def to_int(value: Wide) -> int:
    return (int(value.high) << 32) | int(value.low)


def from_word(value: ArrayLike) -> Wide:
    low = as_word(value)
    return Wide(jnp.zeros_like(low), low)


def from_float(value: Array) -> Wide:
    """Return the integer part of a non-negative float32 that is below 2**64."""
    high = jnp.floor(value * 2.0**-32)
    return Wide(high.astype(np.uint32), (value - high * 2.0**32).astype(np.uint32))


def where(condition: Array, a: Wide, b: Wide) -> Wide:
    return Wide(jnp.where(condition, a.high, b.high), jnp.where(condition, a.low, b.low))


def saturate(value: Wide) -> Array:
    """Return `min(value, 2**32 - 1)` as a single word."""
    return jnp.where(value.high > 0, np.uint32(2**32 - 1), value.low)


def less(a: Wide, b: Wide) -> Array:
    return (a.high < b.high) | ((a.high == b.high) & (a.low < b.low))


def add(a: Wide, b: Wide) -> Wide:
    low = jnp.add(a.low, b.low)
    carry = as_word(low < a.low)
    return Wide(carry + a.high + b.high, low)


def subtract(a: Wide, b: Wide) -> Wide:
    return Wide(jnp.subtract(a.high, b.high) - as_word(a.low < b.low), jnp.subtract(a.low, b.low))


def multiply_words(a: ArrayLike, b: ArrayLike) -> Wide:
    """Return the full 64-bit product of two words."""
    return Wide(mulhi(a, b), as_word(a) * as_word(b))


def multiply_by_word(a: Wide, b: ArrayLike) -> Wide:
    high, low = multiply_words(a.low, b)
    return Wide(high + a.high * as_word(b), low)


def expand_range(value: Wide, count: int) -> Wide:
    """Return `value * count + i` for each i in `range(count)`, along a new last axis."""
    high, low = multiply_by_word(value, count)
    return add(Wide(high[..., None], low[..., None]), from_word(lax.iota(np.uint32, count)))


def multiply_low(a: Wide, b: Wide) -> Wide:
    """Return `a * b % 2**64`."""
    high, low = multiply_by_word(a, b.low)
    return Wide(high + a.low * b.high, low)


def multiply_high(a: Wide, b: Wide) -> Wide:
    """Return `a * b // 2**64`.

    If `a` is uniformly random, each integer below `b` has a probability within 2**-64 of `1 / b`.
    """
    # This is schoolbook multiplication. Each cross product takes in the carry from below it.
    high_by_low = add(multiply_words(a.high, b.low), from_word(mulhi(a.low, b.low)))
    low_by_high = add(multiply_words(a.low, b.high), from_word(high_by_low.low))
    return add(
        add(multiply_words(a.high, b.high), from_word(high_by_low.high)),
        from_word(low_by_high.high),
    )


def divide(value: Wide, divisor: Wide) -> tuple[Wide, Wide]:
    """Return the quotient and the remainder."""
    words = _divide(*value, *divisor)
    return Wide(*words[:2]), Wide(*words[2:])


def _long_division(*words: Array) -> tuple[Array, ...]:
    """Divide with 32-bit arithmetic, in one step for each bit of the largest quotient.

    `words` holds the dividend and then the divisor, and the result holds the quotient and then the
    remainder. Each of them is a high word followed by a low word.
    """
    value, divisor = Wide(*words[:2]), Wide(*words[2:])
    # No higher bit of the quotient can be set, and a longer shift could overflow the divisor.
    top_bit = bit_length(value).astype(np.int32) - bit_length(divisor).astype(np.int32)

    def next_bit(state: tuple[Array, Wide, Wide]) -> tuple[Array, Wide, Wide]:
        bit, quotient, remainder = state
        shifted = shift_left(divisor, as_word(bit))
        fits = (bit <= top_bit) & ~less(remainder, shifted)
        quotient = add(add(quotient, quotient), from_word(fits))
        return bit - 1, quotient, where(fits, subtract(remainder, shifted), remainder)

    start = top_bit.max(initial=-1), jax.tree.map(jnp.zeros_like, value), value
    _, quotient, remainder = lax.while_loop(lambda state: state[0] >= 0, next_bit, start)
    return *quotient, *remainder


def _divide_in_64_bits(*words: Array) -> tuple[Array, ...]:
    """Compute what `_long_division` does, from words that are held in uint64."""
    value, divisor = (words[0] << 32) | words[1], (words[2] << 32) | words[3]
    quotient = lax.div(value, divisor)
    remainder = value - quotient * divisor
    return quotient >> 32, quotient, remainder >> 32, remainder  # each is then cut to 32 bits


_divide = word_primitive(_long_division, _divide_in_64_bits, results=4)


def reciprocal(value: Wide) -> Wide:
    """Return `(2**127 - 1) // value`, for a value of at least 2**63."""
    return Wide(*_reciprocal(*value))


def _reciprocal_by_bits(high: Array, low: Array) -> tuple[Array, ...]:
    """Long division of a number whose bits are all ones, with 32-bit arithmetic.

    Its top 63 bits are less than the divisor, so they are the first remainder, and each of 64 steps
    brings down another one.
    """
    value = Wide(high, low)

    def next_bit(_: Array, state: tuple[Wide, Wide]) -> tuple[Wide, Wide]:
        quotient, remainder = state
        doubled = add(add(remainder, remainder), from_word(1))
        # If the remainder's top bit is set, `doubled` has overflowed, and truly exceeds `value`.
        fits = (remainder.high >= np.uint32(2**31)) | ~less(doubled, value)
        remainder = where(fits, subtract(doubled, value), doubled)
        return add(add(quotient, quotient), from_word(fits)), remainder

    zero = high & 0  # this has the operands' shape and sharding, which the loop's state needs
    start = Wide(zero, zero), Wide(*(zero | word for word in from_int(2**63 - 1)))
    return tuple(lax.fori_loop(0, 64, next_bit, start)[0])


def _reciprocal_in_64_bits(high: Array, low: Array) -> tuple[Array, Array]:
    """The same division in two steps, each of which brings down a word of ones.

    This is Knuth's Algorithm D for a divisor of two digits, which are held in uint64.
    """
    ones, digits = 2**32 - 1, []
    remainder = jnp.full_like(high, 2**63 - 1)
    for _ in range(2):
        # Dividing by the high word alone overestimates the digit by at most 2.
        digit = jnp.minimum(lax.div(remainder, high), ones)
        for _ in range(2):
            rest = remainder - digit * high
            digit -= (rest <= ones) & (digit * low > ((rest << 32) | ones))
        remainder = ((remainder << 32) | ones) - digit * ((high << 32) | low)
        digits.append(digit)
    return digits[0], digits[1]


_reciprocal = word_primitive(_reciprocal_by_bits, _reciprocal_in_64_bits, results=2)


def bit_length(value: Wide) -> Array:
    return jnp.where(value.high > 0, 64 - lax.clz(value.high), 32 - lax.clz(value.low))


def split_bits(value: Wide, bits: Array) -> tuple[Array, Array]:
    """Return `divmod(value, 2**bits)`. `bits` must be below 32, and the quotient fit a word."""
    quotient = (value.high << (32 - bits)) | (value.low >> bits)
    return quotient, value.low & ((np.uint32(1) << bits) - 1)


def join_bits(upper: Array, lower: Array, bits: Array) -> Wide:
    """Return `upper * 2**bits + lower`, which undoes `split_bits`."""
    return Wide(upper >> (32 - bits), (upper << bits) | lower)


def shift_left(value: Wide, bits: Array) -> Wide:
    # `bits` is unsigned, so a negative `32 - bits` or `bits - 32` wraps to a huge number. XLA gives
    # zero for a shift by 32 or more, so the terms that do not apply vanish.
    high = (value.high << bits) | (value.low >> (32 - bits)) | (value.low << (bits - 32))
    return Wide(high, value.low << bits)
