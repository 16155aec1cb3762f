"""Arrays, sizes and indices as users hold them, read without silent narrowing."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._export import is_symbolic
from jaxsample._faults import describe, first_place
from jaxsample._mesh import compiled

AnyArray = Array | np.ndarray
Shape = int | Sequence[int]

MAX_ITEMS = 2**31 - 1
MAX_DRAWS = 2**32


def read_array(value: Any) -> AnyArray:
    """A JAX array as it is; anything else as a NumPy array at its own precision."""
    if isinstance(value, Array):
        return value
    if np.ma.is_masked(value):
        raise TypeError("a masked array has no values under its mask; use .filled(...) first")
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # a list that holds traced values
        return jnp.asarray(value)
    if array.dtype == object and all(isinstance(x, numbers.Real | np.bool_) for x in array.flat):
        return np.array(array.tolist()).reshape(array.shape)  # pandas' nullable columns
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def read_data(value: Any, name: str) -> AnyArray:
    """An array whose items are returned to the user. With x64 off, only fractions are rounded."""
    array = read_array(value)
    if isinstance(array, Array):
        return array
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{name} must hold numbers, got {array.dtype}")
    with np.errstate(over="ignore"):
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow is not array and array.dtype.kind in "iuf":
        changed = array[(narrow != array) & (array == array)]
        if (changed == changed.round()).any():  # such as an identifier or a timestamp
            raise ValueError(
                f"{name} holds whole numbers too large for {narrow.dtype}, with x64 off"
            )
    return narrow


def read_data_tree(tree: Any, name: str) -> Any:
    """`read_data` on each array of a pytree, in which a list of numbers is one array."""
    return jax.tree.map(lambda leaf: read_data(leaf, name), tree, is_leaf=is_list_of_numbers)


def is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(np.isscalar(x) or is_list_of_numbers(x) for x in node)


def read_count(value: Any, name: str, minimum: int = 0, maximum: int = MAX_ITEMS) -> int:
    """A static integer within limits."""
    try:
        count = operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be a concrete integer, got {value!r}") from error
    if not minimum <= count <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, got {count}")
    return count


def read_length(value: Any, name: str, maximum: int = MAX_ITEMS) -> int:
    """The length of an axis, which for `jax.export` may be symbolic."""
    return value if is_symbolic(value) else read_count(value, name, 0, maximum)


def read_shape(shape: Shape, name: str) -> tuple[int, ...]:
    """The shape of the draws from one row."""
    given: Any = [shape] if is_symbolic(shape) else shape
    given = given if isinstance(given, tuple | list) else np.atleast_1d(np.asarray(given))
    sizes = tuple(read_length(size, name, MAX_DRAWS) for size in given)
    if not is_symbolic(*sizes) and math.prod(sizes) > MAX_DRAWS:
        raise ValueError(f"{name} {sizes} is past the limit of 2**32 draws from a row")
    return sizes


def read_flag(value: Any, name: str) -> bool:
    """A static boolean. Any other number or a list was meant for something else."""
    if np.ndim(value) or value not in (False, True, None):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def read_where(where: Any, shape: tuple[int, ...]) -> AnyArray | None:
    """Booleans that say which of `shape` take part, or None for all."""
    if where is None:
        return None
    mask = read_array(where)
    if mask.dtype != bool and mask.size != 0:
        raise TypeError(f"where must be booleans, got {mask.dtype}")
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"where must broadcast to shape {shape}, got {mask.shape}. It skips whole rows: "
            "to rule out an item, give it a zero weight or a logit of -inf"
        )
    return mask if mask.dtype == bool else mask.astype(bool)


def only_where(where: Array | None, values: Array, otherwise: Any = 0) -> Array:
    return values if where is None else jnp.where(where, values, otherwise)


def read_indices(value: Any, name: str) -> AnyArray:
    """int32 indices. One that int32 cannot hold stays out of range, and never wraps."""
    indices = read_array(value)
    if indices.dtype == np.int32:
        return indices
    if indices.dtype.kind not in "iu" and indices.size != 0:
        raise TypeError(f"{name} must be integers, got {indices.dtype}")
    if indices.dtype.itemsize >= 4:
        indices = indices.clip(0 if indices.dtype.kind == "u" else -MAX_ITEMS, MAX_ITEMS)
    return indices.astype(np.int32)


def require_integer(value: Any, name: str) -> None:
    if value.shape or value.dtype.kind not in "iu":
        raise TypeError(f"{name} must be one integer, got {value.dtype}{list(value.shape)}")


def in_range(indices: AnyArray, size: int | Array) -> Any:
    return (indices >= 0) & (indices < size)


def locate_index(value: Any, size: int, where: Any = None) -> str:
    """Where the first index outside `range(size)` lies, among those that take part."""
    indices, takes_part = np.broadcast_arrays(value, True if where is None else where)
    place = first_place(takes_part & ((indices < 0) | (indices >= size)))
    return f": got {indices[place]}{describe('at position', place)}, expected 0 to {size - 1}"


@compiled("axis")
def take(array: Array, indices: Array, axis: int) -> Array:
    """`jnp.take`, for use outside a compiled core."""
    return jnp.take(array, indices, axis)


def pick(array: Array, *indices: Array) -> Array:
    """`array[indices]` with indices clamped, which skips the wrapping of negative ones."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)
