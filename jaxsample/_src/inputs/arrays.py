"""Arrays, sizes and indices as users hold them, read without silent narrowing."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.backend.indexing import MAX_ITEMS
from jaxsample._src.checks.faults import describe_place, first_place
from jaxsample._src.types import AnyArray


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


def locate_index(value: Any, size: int, where: Any = None) -> str:
    """Where the first index outside `range(size)` lies, among those that take part."""
    indices, takes_part = np.broadcast_arrays(value, True if where is None else where)
    place = first_place(takes_part & ((indices < 0) | (indices >= size)))
    return f": got {indices[place]}{describe_place('at position', place)}, expected 0 to {size - 1}"
