"""Validating counts, shapes and flags, which must be known while a function is traced.

In each function, `name` is what an error message calls the argument.
"""

import math
import operator
from typing import Any

import numpy as np

from jaxsample._src.backend.indexing import MAX_DRAWS, MAX_ITEMS
from jaxsample._src.backend.jax_export import is_symbolic
from jaxsample._src.types import Shape


def read_count(value: Any, name: str, minimum: int = 0, maximum: int = MAX_ITEMS) -> int:
    """Return a concrete integer as an `int`, or raise if it is outside the inclusive limits."""
    try:
        count = operator.index(value)
    except TypeError as error:
        raise TypeError(f"{name} must be a concrete integer, got {value!r}") from error
    if not minimum <= count <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}, got {count}")
    return count


def read_length(value: Any, name: str, maximum: int = MAX_ITEMS) -> int:
    """Validate the length of an axis. A symbolic one, from `jax.export`, is returned as it is."""
    return value if is_symbolic(value) else read_count(value, name, maximum=maximum)


def read_shape(shape: Shape, name: str) -> tuple[int, ...]:
    """Return the shape of the draws from one row as a tuple, given one length or several."""
    given: Any = [shape] if is_symbolic(shape) else shape
    given = given if isinstance(given, tuple | list) else np.atleast_1d(np.asarray(given))
    sizes = tuple(read_length(size, name, MAX_DRAWS) for size in given)
    if not is_symbolic(*sizes) and math.prod(sizes) > MAX_DRAWS:
        raise ValueError(f"{name} {sizes} is past the limit of 2**32 draws from a row")
    return sizes


def read_flag(value: Any, name: str) -> bool:
    """Return a concrete boolean as a `bool`. 0, 1 and None are accepted too.

    Any other number, or a list, is rejected, because it was probably meant for another argument.
    """
    if not isinstance(value, bool) and (np.ndim(value) or value not in (False, True, None)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
