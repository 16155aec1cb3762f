"""Arithmetic on words (uint32 values) that uses 64-bit integers even with x64 mode off.

x64 mode cannot be turned on inside a traced function, because that breaks under an outer `jit`,
`scan` or `grad`. It can be turned on while a primitive is lowered, because no transformation comes
after that. So each operation is a primitive that lowers to 64-bit code, or to 32-bit code on a
device that has no 64-bit integers.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from jaxsample._src.backend import device_schedules
from jaxsample._src.backend.compilation import default_promotion


def as_word(value: ArrayLike) -> Array:
    return jnp.asarray(value, dtype=np.uint32)


WordFunction = Callable[..., tuple[Array, ...]]


def word_primitive(
    portable: WordFunction,
    native: WordFunction,
    results: int,
    job: device_schedules.Job = device_schedules.WORD_ARITHMETIC,
) -> WordFunction:
    """Return an elementwise function of uint32 arrays that has a 32-bit and a 64-bit schedule.

    Args:
        portable: The function in uint32 arithmetic. The primitive is named after it.
        native: The same function in 64 bits. It gets its operands as uint64, and the low 32 bits of
            each of its results are kept.
        results: The number of arrays that the function returns.
        job: Says which platform gets which schedule.
    """

    @default_promotion()
    def widened(*words: Array) -> list[Array]:
        return [x.astype(np.uint32) for x in native(*(word.astype(np.uint64) for word in words))]

    def lower_in_64_bits(
        context: mlir.LoweringRuleContext, *operands: ir.Value
    ) -> Sequence[ir.Value]:
        with jax.enable_x64():
            return mlir.lower_fun(widened)(context, *operands)

    primitive = Primitive(f"jaxsample{portable.__name__}")
    primitive.multiple_results = True
    primitive.def_impl(portable)
    primitive.def_abstract_eval(lambda first, *_: [first] * results)
    batching.defbroadcasting(primitive)
    job.register_lowerings(
        primitive,
        in_64_bits=lower_in_64_bits,
        in_32_bits=mlir.lower_fun(default_promotion()(portable)),
    )

    @jax.jit(inline=True)
    @default_promotion()
    def bind(*words: Array) -> tuple[Array, ...]:
        # The primitive needs operands of one type. This zero has the shape and the sharding of all
        # of them together, and each operand takes those on when it is combined with the zero.
        zero = functools.reduce(jnp.bitwise_or, words) & 0
        return tuple(primitive.bind(*(word | zero for word in words)))

    return lambda *words: bind(*(jnp.asarray(word, np.uint32) for word in words))


def mulhi(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the high 32 bits of the 64-bit product of two words.

    This replaces `lax.mulhi`, which on JAX 0.10 fails on more than one device.
    """
    return _mulhi(a, b)[0]


def _mulhi_by_halves(a: Array, b: Array) -> tuple[Array]:
    """Long multiplication in 16-bit digits, so that no partial sum overflows 32 bits."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    cross_a = a_high * b_low + ((a_low * b_low) >> 16)
    cross_b = a_low * b_high + (cross_a & 0xFFFF)
    return (a_high * b_high + (cross_a >> 16) + (cross_b >> 16),)


_mulhi = word_primitive(_mulhi_by_halves, lambda a, b: ((a * b) >> 32,), results=1)
