"""Support for `jax.export`: serialising the library's pytrees, and handling symbolic shapes."""

import ast
import collections
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from jaxsample._src.backend import tuning

T = TypeVar("T", bound=type)

_times_named: collections.Counter[str] = collections.Counter()


def exportable(cls: T) -> T:
    """Register a pytree class so that an exported function can take it or return it.

    The class's static data must be Python literals, because they are saved with `repr`.
    """
    # The names of the library's own classes leave out the private module, so that moving a class
    # breaks no saved function.
    is_ours = cls.__module__.startswith("jaxsample.")
    name = f"{'jaxsample' if is_ours else cls.__module__}.{cls.__qualname__}"
    _times_named[name] += 1
    if _times_named[name] > 1:  # The class was defined again, as happens in a notebook.
        name += f"#{_times_named[name]}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda static: repr(static).encode(),
            deserialize_auxdata=lambda text: ast.literal_eval(text.decode()),
        )
    return cls


def is_symbolic(*sizes: Any) -> bool:
    """Whether any of `sizes` is a symbolic dimension, whose value is unknown during tracing."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def planned_size(shape: Iterable[int]) -> int:
    """Return the number of elements in `shape`, for use in choosing a method or a schedule.

    A symbolic axis has no known length, so it counts as a batch of typical size.
    """
    return math.prod(tuning.TYPICAL_BATCH_SIZE if is_symbolic(size) else size for size in shape)
