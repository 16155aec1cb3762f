"""Index arithmetic and gathers, and the limits that 32-bit indices set."""

import math
from typing import overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.backend import tuning
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.jax_export import is_symbolic
from jaxsample._src.types import AnyArray

MAX_ITEMS = 2**31 - 1  # Indices are int32.
MAX_DRAWS = 2**32  # Draws are numbered by `counters`, which are uint32.


def counters(shape: tuple[int, ...]) -> Array:
    """Return the uint32 numbers 0, 1, 2, ... laid out in `shape`, in row-major order."""
    if not is_symbolic(*shape) and math.prod(shape) > 2**32:
        raise ValueError(f"shape {shape} is past the limit of 2**32 elements in one call")
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def padded_size(size: int) -> int:
    """Round a size up to one of a few values, so that most new sizes compile nothing.

    It is a power of two, except that a very large size grows by at most a quarter, to save memory.
    """
    bits = max(size - 1, 0).bit_length()
    if size <= tuning.MAX_DOUBLED_SIZE:
        return 2**bits
    step = 2 ** (bits - 3)
    return max(size, min(size + -size % step, MAX_ITEMS))


def only_where(where: Array | None, values: Array, otherwise: ArrayLike = 0) -> Array:
    """`jnp.where` for an optional mask. A mask of None keeps all the values."""
    return values if where is None else jnp.where(where, values, otherwise)


@overload
def in_range(indices: Array, size: int | Array) -> Array: ...
@overload
def in_range(indices: np.ndarray, size: int) -> np.ndarray: ...
def in_range(indices: AnyArray, size: int | Array) -> AnyArray:
    return (indices >= 0) & (indices < size)


@compiled("axis")
def take(array: Array, indices: Array, axis: int) -> Array:
    """`jnp.take` that also accepts explicit sharding, for use outside a `compiled` function."""
    return jnp.take(array, indices, axis)


def gather_clipped(array: Array, *indices: Array) -> Array:
    """Return `array[indices]`, with each index clamped to the bounds of its axis.

    A negative index reads element 0. That saves the arithmetic of counting it from the end.
    """
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def read_element(vector: Array, index: Array) -> Array:
    """Return `vector[index]` inside a scalar loop. The index is clamped to the vector.

    If the loop also writes to the vector, a value that is read before the write may be used only
    to compute that write. Any other use makes XLA copy the vector in every iteration.
    """
    return lax.dynamic_index_in_dim(vector, index, keepdims=False, allow_negative_indices=False)


def write_element(vector: Array, index: Array, value: Array) -> Array:
    """Return `vector` with `value` at `index`, which is clamped. See `read_element`."""
    return lax.dynamic_update_index_in_dim(vector, value, index, 0, allow_negative_indices=False)
