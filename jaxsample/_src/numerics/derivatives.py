"""Giving a value that is already known the derivatives of a simpler formula for it."""

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def with_derivatives_of(formula: Array, value: Array) -> Array:
    """Return `value`, with the derivatives of `formula`.

    The two must be mathematically equal. The value of `formula` is never read, so the compiler
    removes its computation.
    """
    return lax.stop_gradient(value) + _zero_with_tangent.bind(formula)


# This primitive returns zeros, but passes its operand's tangent through. A `custom_jvp` cannot do
# the job: it would lose its rule inside `scan`, and give wrong second derivatives.
_zero_with_tangent = Primitive("jaxsample_zero_with_tangent")
_zero_with_tangent.def_impl(jnp.zeros_like)
_zero_with_tangent.def_abstract_eval(lambda formula: formula)
ad.defjvp(_zero_with_tangent, lambda tangent, _formula: tangent)
batching.defvectorized(_zero_with_tangent)
mlir.register_lowering(_zero_with_tangent, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
