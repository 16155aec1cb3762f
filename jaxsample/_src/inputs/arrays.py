"""Converting users' arrays, masks and indices, without silently changing their values.

With x64 mode off, JAX narrows 64-bit input to 32 bits, which can turn one integer into another.
These functions keep such input in NumPy until it can be narrowed safely. Where a function takes
`name`, that is what an error message calls the argument.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsample._src.backend.indexing import MAX_ITEMS
from jaxsample._src.checks.faults import describe_index, first_true_index
from jaxsample._src.types import AnyArray, ArrayInput


def read_array(value: ArrayInput) -> AnyArray:
    """Return a JAX array as it is, and other input as a NumPy array of its own precision.

    Unlike `read_data`, this does not narrow: `[1, 2]` gives int64 even with x64 off. The exception
    is a list that holds traced values, which becomes a JAX array.
    """
    if isinstance(value, Array):
        return value
    if np.ma.is_masked(value):
        raise TypeError("a masked array has no values under its mask; use .filled(...) first")
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # a list that holds traced values
        return jnp.asarray(value)
    if array.dtype == object and all(isinstance(x, numbers.Real | np.bool_) for x in array.flat):
        # pandas' nullable columns arrive as arrays of objects, so infer a numeric dtype.
        return np.array(array.tolist()).reshape(array.shape)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def read_data(value: ArrayInput, name: str) -> AnyArray:
    """Narrow an array whose items will be handed back to the user to a dtype that JAX holds.

    With x64 off, `[1, 2]` gives int32, and 0.1 is rounded to float32. Changing a whole number is an
    error, because it could be an identifier or a timestamp. That covers 2**40, which int32 cannot
    reach, and also 1e30, which float32 can reach but not hold exactly.
    """
    array = read_array(value)
    if isinstance(array, Array):
        return array
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{name} must hold numbers, got {array.dtype}")
    with np.errstate(over="ignore"):
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow is not array and array.dtype.kind in "iuf":
        changed = array[(narrow != array) & (array == array)]  # the second test leaves out NaN
        if (changed == changed.round()).any():
            raise ValueError(
                f"{name} holds whole numbers too large for {narrow.dtype}, with x64 off"
            )
    return narrow


def read_data_tree(tree: Any, name: str) -> Any:
    """Apply `read_data` to each array of a pytree. A list of numbers counts as one array."""
    return jax.tree.map(lambda leaf: read_data(leaf, name), tree, is_leaf=is_list_of_numbers)


def is_list_of_numbers(node: object) -> bool:
    """Return whether `node` is a list of scalars, or of such lists to any depth."""
    return isinstance(node, list) and all(np.isscalar(x) or is_list_of_numbers(x) for x in node)


def read_where(where: ArrayInput | None, shape: tuple[int, ...]) -> AnyArray | None:
    """Validate a `where=` mask, which must broadcast to `shape`, and return it unbroadcast.

    The mask says which rows take part in a call. None means all of them, and is returned as it is.
    """
    if where is None:
        return None
    mask = read_array(where)
    if mask.dtype != bool and mask.size != 0:  # `[]` arrives as float64
        raise TypeError(f"where must be booleans, got {mask.dtype}")
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (1, whole) for size, whole in sizes):
        raise ValueError(
            f"where must broadcast to shape {shape}, got {mask.shape}. It skips whole rows: "
            "to rule out an item, give it a zero weight or a logit of -inf"
        )
    return mask if mask.dtype == bool else mask.astype(bool)


def read_indices(value: ArrayInput, name: str) -> AnyArray:
    """Convert indices to int32. One that does not fit is clipped, so it stays out of range."""
    indices = read_array(value)
    if indices.dtype == np.int32:
        return indices
    if indices.dtype.kind not in "iu" and indices.size != 0:  # `[]` arrives as float64
        raise TypeError(f"{name} must be integers, got {indices.dtype}")
    # The bounds must fit the dtype that is clipped. A dtype of under 32 bits needs no clipping.
    if indices.dtype.itemsize >= 4:
        lowest = 0 if indices.dtype.kind == "u" else -MAX_ITEMS
        indices = indices.clip(lowest, MAX_ITEMS)
    return indices.astype(np.int32)


def require_integer(value: AnyArray | np.integer, name: str) -> None:
    """Raise unless `value` is a scalar of an integer dtype. It may be traced."""
    if value.shape or value.dtype.kind not in "iu":
        raise TypeError(f"{name} must be one integer, got {value.dtype}{list(value.shape)}")


def locate_index(value: ArrayInput, size: int, where: ArrayInput | None = None) -> str:
    """Return the end of an error message, which names the first index outside `range(size)`.

    Positions where the mask `where` is False are skipped. Runs on the host.
    """
    indices, takes_part = np.broadcast_arrays(value, True if where is None else where)
    place = first_true_index(takes_part & ((indices < 0) | (indices >= size)))
    return f": got {indices[place]}{describe_index('at position', place)}, expected 0 to {size - 1}"
