"""Deciding when XLA stores an array in memory, and when it updates one in place."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.compilation import default_promotion
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.jax_export import is_symbolic

T = TypeVar("T")

_IS_OLD_XLA = jax.__version_info__ < (0, 11, 1)


def _store(array: Array) -> Array:
    """Return `array` unchanged, but make XLA's CPU backend write it to memory."""
    # The backend removes a bare barrier before it fuses kernels. It does keep a call that is marked
    # as not inlineable, and the argument of that call has to be stored.
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(array), inlineable="false")


def store_vectorised(array: Array) -> Array:
    """Return `array` unchanged, but computed into memory by a kernel that a CPU can vectorise.

    XLA vectorises only a kernel's last axis. It does so badly if that axis is short, or if it has
    an odd length and is split over threads. Such an array is stored transposed or padded.
    """
    if (
        is_symbolic(*array.shape)
        or not tuning.THREADED_KERNEL_SIZE <= array.size <= MAX_ITEMS - tuning.VECTOR_MULTIPLE
    ):
        return _store(array)
    squeezed = array.squeeze()
    if squeezed.ndim == 1 and array.size % 2:
        # Pad by reading past the end, which repeats the last element, and store it in even rows.
        padded_size = array.size + (-array.size % tuning.VECTOR_MULTIPLE)
        grid = lax.iota(np.int32, padded_size).reshape(-1, tuning.VECTOR_MULTIPLE)
        return _store(gather_clipped(squeezed, grid)).ravel()[: array.size].reshape(array.shape)
    if squeezed.shape[-1] < min(tuning.MIN_VECTORISED_AXIS, squeezed.shape[0]):
        return _store(squeezed.T).T.reshape(array.shape)
    return _store(array)


def _storing_primitive(
    name: str, force_store: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Return an identity function that a CPU lowers as `force_store`.

    It is a primitive because it is used so often, and a primitive costs almost nothing to trace.
    Under `vmap`, `force_store` gets the whole batch, with the mapped axes first.
    """
    primitive = Primitive(name)
    primitive.def_impl(lambda array: array)
    primitive.def_abstract_eval(lambda array: array)
    batching.primitive_batchers[primitive] = lambda arrays, axes: (
        primitive.bind(jnp.moveaxis(arrays[0], axes[0], 0)),
        0,
    )
    device_schedules.MATERIALIZE.register_lowerings(
        primitive,
        force_store=mlir.lower_fun(default_promotion()(force_store), multiple_results=False),
        leave_to_xla=lambda _context, array: [array],
    )
    return primitive.bind


materialize = _storing_primitive("jaxsample_materialize", store_vectorised)
"""Return an array unchanged, but have it computed once and stored. This is not differentiable.

Left alone, XLA's CPU backend recomputes an array inside every kernel that reads it. For a chain of
gathers, that multiplies both the work and the compile time. On other devices this does nothing.
"""


store = _storing_primitive("jaxsample_store", _store)
"""Like `materialize`, for an array whose last axis is known to vectorise as it is."""


def fuse_into_reader(gathered: Array) -> Array:
    """Return the result of a gather unchanged, but keep a CPU from storing it before it is used.

    Before JAX 0.11.1, a barrier stops the rewrites that lead to the store, and is itself removed in
    time for fusion. Later versions need no barrier, and would store the array because of it.
    """
    return lax.optimization_barrier(gathered) if _IS_OLD_XLA else gathered


def in_place(update: Callable[[T], T], state: T) -> T:
    """Return `update(state)`, without copying the large arrays that it scatters into and reads.

    Before JAX 0.11.1, the CPU backend copies such arrays in a branch of a `cond`, but not in the
    body of a loop. On those versions, a CPU therefore runs the update as a loop of one iteration.
    """
    if not _IS_OLD_XLA:
        return update(state)
    update = jax.jit(update)  # so that the two schedules share one trace

    def as_a_loop(state: T) -> T:
        # The barrier hides the number of iterations from XLA, so that it cannot unroll the loop.
        once = lax.optimization_barrier(jnp.int32(1))
        return lax.fori_loop(np.int32(0), once, lambda _, state: update(state), state)

    return device_schedules.UPDATE_IN_PLACE.run(state, inside_a_loop=as_a_loop, directly=update)
