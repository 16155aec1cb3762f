"""The upper word of a 32-bit product.

`lax.mulhi` will not do: on JAX 0.10 it fails to compile for more than one device, and it puts
64-bit types into exported programs.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike


def mulhi(a: ArrayLike, b: ArrayLike) -> Array:
    a, b = jnp.asarray(a, np.uint32), jnp.asarray(b, np.uint32)
    a = a | b & 0  # the result takes its shape and sharding from `a`
    return _primitive.bind(a, jnp.broadcast_to(b, a.shape) if b.ndim else b)


def by_halves(a: Array, b: Array) -> Array:
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def _by_widening(a: Array, b: Array) -> Array:
    return (a.astype(np.uint64) * b.astype(np.uint64) >> 32).astype(np.uint32)


def _lower_for_cpu(context: Any, *operands: Any) -> Any:
    with jax.enable_x64():  # safe here, because no transformation comes after lowering
        return mlir.lower_fun(_by_widening, multiple_results=False)(context, *operands)


_primitive = Primitive("jaxsample_mulhi")
_primitive.def_impl(by_halves)
_primitive.def_abstract_eval(lambda a, b: a)
batching.defbroadcasting(_primitive)
mlir.register_lowering(_primitive, mlir.lower_fun(by_halves, multiple_results=False))
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
