"""Deciding when XLA stores an array in memory, and when it updates one in place."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsample._src.backend import platforms, tuning
from jaxsample._src.backend.export import is_symbolic
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped

T = TypeVar("T")


def _store(array: Array) -> Array:
    # The backend drops a bare barrier before it fuses, but keeps a call that may not be inlined.
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(array), inlineable="false")


def store_vectorised(array: Array) -> Array:
    """Only a kernel's last axis is vectorised, so give it a long one that threads do not split."""
    if (
        is_symbolic(*array.shape)
        or not tuning.THREADED_KERNEL_SIZE <= array.size <= MAX_ITEMS - tuning.VECTOR_MULTIPLE
    ):
        return _store(array)
    squeezed = array.squeeze()
    if squeezed.ndim == 1 and array.size % 2:
        grid = lax.iota(np.int32, array.size + -array.size % tuning.VECTOR_MULTIPLE).reshape(
            -1, tuning.VECTOR_MULTIPLE
        )
        return _store(gather_clipped(squeezed, grid)).ravel()[: array.size].reshape(array.shape)
    if squeezed.shape[-1] < min(tuning.MIN_VECTORISED_AXIS, squeezed.shape[0]):
        return _store(squeezed.T).T.reshape(array.shape)
    return _store(array)


materialize: Callable[[Any], Array] = platforms.MATERIALIZE.batched(
    force_store=store_vectorised, leave_to_xla=lambda array: array
)
"""Compute an array once, into memory. Not differentiable.

Left alone, the CPU backend copies a producer into every consumer, which for a chain of gathers
multiplies both the work and the compile time.
"""


def in_place(update: Callable[[T], T], state: T) -> T:
    """`update(state)`, for an update that scatters into large arrays and reads them back.

    Before JAX 0.11.1 the CPU backend copies such arrays in a branch of a `cond`, but not in the
    body of a loop. So there the update is a loop that runs once.
    """
    if jax.__version_info__ >= (0, 11, 1):
        return update(state)
    update = jax.jit(update)  # traced once for both forms

    def as_a_loop(state: T) -> T:
        once = lax.optimization_barrier(jnp.int32(1))  # which XLA cannot see, and so not unroll
        return lax.fori_loop(np.int32(0), once, lambda _, state: update(state), state)

    return platforms.UPDATE_IN_PLACE.run(state, inside_a_loop=as_a_loop, directly=update)
