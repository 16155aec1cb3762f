"""Index arithmetic and gathers, and the limits that 32-bit indices set."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.export import is_symbolic
from jaxsample._src.types import AnyArray


def counters(shape: tuple[int, ...]) -> Array:
    """0, 1, 2, ... laid out in `shape`."""
    if not is_symbolic(*shape) and math.prod(shape) > 2**32:
        raise ValueError(f"shape {shape} is past the limit of 2**32 elements in one call")
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


MAX_ITEMS = 2**31 - 1
MAX_DRAWS = 2**32


def only_where(where: Array | None, values: Array, otherwise: Any = 0) -> Array:
    return values if where is None else jnp.where(where, values, otherwise)


def in_range(indices: AnyArray, size: int | Array) -> Any:
    return (indices >= 0) & (indices < size)


@compiled("axis")
def take(array: Array, indices: Array, axis: int) -> Array:
    """`jnp.take`, for use outside a compiled core."""
    return jnp.take(array, indices, axis)


def gather_clipped(array: Array, *indices: Array) -> Array:
    """`array[indices]` with indices clamped, which skips the wrapping of negative ones."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)
