"""What `jax.export` needs: names for our pytrees, and schedules for symbolic shapes."""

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
    """Let a pytree class, whose static data are Python literals, be serialised with a function."""
    # Our own names leave out the private module, so that moving a class breaks no saved function.
    is_ours = cls.__module__.startswith("jaxsample.")
    name = f"{'jaxsample' if is_ours else cls.__module__}.{cls.__qualname__}"
    _times_named[name] += 1
    if _times_named[name] > 1:  # a class that was defined again, as in a notebook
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
    return any(map(jax.export.is_symbolic_dim, sizes))


def planned_size(shape: Iterable[Any]) -> int:
    """The number of elements to choose a method for. A symbolic axis counts as a typical batch."""
    return math.prod(tuning.TYPICAL_BATCH_SIZE if is_symbolic(size) else size for size in shape)
