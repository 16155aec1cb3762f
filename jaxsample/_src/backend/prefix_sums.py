"""Prefix sums of integers, and the expansion of runs whose ends are such sums."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.backend import device_schedules, tuning
from jaxsample._src.backend.buffers import store_vectorised
from jaxsample._src.backend.jax_export import planned_size


def _cumsum(counts: Array) -> Array:
    return jnp.cumsum(counts, axis=-1, dtype=counts.dtype)


def _running_total(counts: Array) -> Array:
    """The CPU's schedule: a scalar loop for one long vector, and `cumsum` for anything else."""
    if counts.ndim > 1 or planned_size(counts.shape) < tuning.MIN_SCALAR_LOOP_LENGTH:
        return _cumsum(counts)
    counts = store_vectorised(counts)
    zero = counts[0] * 0  # Unlike a constant, this varies as `counts` does under `shard_map`.
    return lax.scan(lambda total, count: (total + count,) * 2, zero, counts)[1]


prefix_sum = device_schedules.PREFIX_SUM.batched(scalar_loop=_running_total, cumsum=_cumsum)
"""Return the inclusive prefix sums of integers along the last axis."""


def expand_runs(ends: Array, length: int) -> Array:
    """Return the number of the run that holds each position from 0 to `length - 1`.

    `ends` is sorted, and run i stops just before position `ends[i]`. For example, the ends
    [2, 2, 5] and a length of 6 give [0, 0, 2, 2, 2, 3]: positions after the last run get
    `len(ends)`.
    """
    at_ends = jnp.zeros(length, np.int32).at[ends]
    runs_ending = at_ends.add(1, mode="drop", indices_are_sorted=True, wrap_negative_indices=False)
    return prefix_sum(runs_ending)
