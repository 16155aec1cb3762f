"""Schedules for XLA's CPU backend. None changes a value, and other devices get the plain form."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsample._export import is_symbolic, planned_size
from jaxsample._inputs import MAX_ITEMS, pick
from jaxsample._mesh import usual_promotion

T = TypeVar("T")

_LANES = 64
_SPLIT_FROM = 512  # a smaller kernel runs on one thread
_LOOP_FROM = 32  # a shorter cumsum is one or two kernels


def on_cpu(schedule: Callable[[Array], Array], plain: Callable[[Array], Array]) -> Callable:
    """`plain`, run as `schedule` on a CPU. The schedule sees the axes that `vmap` adds."""

    @jax.custom_batching.custom_vmap
    @usual_promotion()
    def function(array: Array) -> Array:
        return lax.platform_dependent(array, cpu=schedule, default=plain)

    function.def_vmap(lambda _size, _batched, array: (function(array), True))
    return jax.jit(function)


def _store(array: Array) -> Array:
    # The backend drops a bare barrier before it fuses, but keeps a call that may not be inlined.
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(array), inlineable="false")


def _store_vectorised(array: Array) -> Array:
    """Only a kernel's last axis is vectorised, so give it a long one that threads do not split."""
    if is_symbolic(*array.shape) or not _SPLIT_FROM <= array.size <= MAX_ITEMS - _LANES:
        return _store(array)
    squeezed = array.squeeze()
    if squeezed.ndim == 1 and array.size % 2:
        grid = lax.iota(np.int32, array.size + -array.size % _LANES).reshape(-1, _LANES)
        return _store(pick(squeezed, grid)).ravel()[: array.size].reshape(array.shape)
    if squeezed.shape[-1] < min(32, squeezed.shape[0]):
        return _store(squeezed.T).T.reshape(array.shape)
    return _store(array)


settle = on_cpu(_store_vectorised, lambda array: array)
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

    return lax.platform_dependent(state, cpu=as_a_loop, default=update)


def _cumsum(counts: Array) -> Array:
    return jnp.cumsum(counts, axis=-1, dtype=counts.dtype)


def _running_total(counts: Array) -> Array:
    if counts.ndim > 1 or planned_size(counts.shape) < _LOOP_FROM:
        return _cumsum(counts)
    counts = _store_vectorised(counts)
    return lax.scan(lambda total, count: (total + count,) * 2, counts[0] * 0, counts)[1]


prefix_sum = on_cpu(_running_total, _cumsum)
"""Inclusive sums of integers along the last axis."""


def run_indices(ends: Array, length: int) -> Array:
    """For each position below `length`, how many of the sorted `ends` it has reached."""
    places = jnp.zeros(length, np.int32).at[ends]
    marks = places.add(1, mode="drop", indices_are_sorted=True, wrap_negative_indices=False)
    return prefix_sum(marks)
