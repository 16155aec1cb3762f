"""Running sums of integers, and the run lengths that they describe."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import platforms, tuning
from jaxsample._src.backend.buffers import store_vectorised
from jaxsample._src.backend.export import planned_size


def _cumsum(counts: Array) -> Array:
    return jnp.cumsum(counts, axis=-1, dtype=counts.dtype)


def _running_total(counts: Array) -> Array:
    if counts.ndim > 1 or planned_size(counts.shape) < tuning.MIN_SCALAR_LOOP_LENGTH:
        return _cumsum(counts)
    counts = store_vectorised(counts)
    return lax.scan(lambda total, count: (total + count,) * 2, counts[0] * 0, counts)[1]


prefix_sum = platforms.PREFIX_SUM.batched(scalar_loop=_running_total, cumsum=_cumsum)
"""Inclusive sums of integers along the last axis."""


def expand_runs(ends: Array, length: int) -> Array:
    """For each position below `length`, how many of the sorted `ends` it has reached."""
    places = jnp.zeros(length, np.int32).at[ends]
    marks = places.add(1, mode="drop", indices_are_sorted=True, wrap_negative_indices=False)
    return prefix_sum(marks)
