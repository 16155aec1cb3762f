"""Reading counts, shapes and flags, which are known while a function is traced."""

import math
import operator
from typing import Any

import numpy as np

from jaxsample._src.backend.export import is_symbolic
from jaxsample._src.backend.indexing import MAX_DRAWS, MAX_ITEMS
from jaxsample._src.types import Shape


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
