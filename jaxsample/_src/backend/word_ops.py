"""Arithmetic on 32-bit words that a CPU does in its own 64-bit registers.

x64 mode cannot be turned on inside a traced function, but it can while a primitive is lowered,
because no transformation comes after that. Other devices get the 32-bit form.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxsample._src.backend import platforms
from jaxsample._src.backend.compilation import default_promotion


def as_word(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=np.uint32)


OnWords = Callable[..., tuple[Array, ...]]


def word_primitive(portable: OnWords, native: OnWords, results: int) -> OnWords:
    """A function of uint32 arrays, in two forms. Of `native`'s uint64 results, 32 bits are kept."""

    @default_promotion()
    def widened(*words: Array) -> list[Array]:
        return [x.astype(np.uint32) for x in native(*(word.astype(np.uint64) for word in words))]

    def lower_in_64_bits(context: Any, *operands: Any) -> Any:
        with jax.enable_x64():
            return mlir.lower_fun(widened)(context, *operands)

    primitive = Primitive(f"jaxsample{portable.__name__}")
    primitive.multiple_results = True
    primitive.def_impl(portable)
    primitive.def_abstract_eval(lambda first, *_: [first] * results)
    batching.defbroadcasting(primitive)
    platforms.WORD_ARITHMETIC.register_lowerings(
        primitive,
        in_64_bits=lower_in_64_bits,
        in_32_bits=mlir.lower_fun(default_promotion()(portable)),
    )

    @jax.jit(inline=True)
    @default_promotion()
    def bind(*words: Array) -> tuple[Array, ...]:
        # Each operand takes on the shape and the sharding of all of them.
        zero = functools.reduce(jnp.bitwise_or, words) & 0
        return tuple(primitive.bind(*(word | zero for word in words)))

    return lambda *words: bind(*(jnp.asarray(word, np.uint32) for word in words))


def mulhi(a: ArrayLike, b: ArrayLike) -> Array:
    """The upper word of a product. On JAX 0.10, `lax.mulhi` fails on more than one device."""
    return _mulhi(a, b)[0]


def _mulhi_by_halves(a: Array, b: Array) -> tuple[Array]:
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return (a_high * b_high + (first >> 16) + (second >> 16),)


_mulhi = word_primitive(_mulhi_by_halves, lambda a, b: (a * b >> 32,), results=1)
