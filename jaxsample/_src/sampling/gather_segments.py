"""Cutting the windows that `sample_segments` drew out of the episodes' data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import gather_clipped, in_range
from jaxsample._src.backend.prefix_sums import prefix_sum
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arrays import read_data_tree, read_indices
from jaxsample._src.sampling.segments import Segments, pad_episodes, require_episode_vectors
from jaxsample._src.types import ArrayInput


def gather_segments(
    data: Any,
    lengths: ArrayInput,
    segments: Segments,
    *,
    starts: ArrayInput | None = None,
    fill: ArrayLike = 0,
    check: Check = True,
) -> Any:
    """Cut `[batch, window, ...]` windows from a pytree of `[steps, ...]` arrays.

    Args:
        data: Arrays that hold the episodes.
        lengths: The number of steps in each episode.
        segments: The windows to cut.
        starts: For a ring buffer, the index of each episode's first step. An episode that reaches
            the end of the arrays goes on at their beginning. By default, episodes lie end to end.
        fill: The value for steps outside an episode.
        check: Raise if the segments do not fit `lengths`, or the episodes do not fit the data.
    """
    data = read_data_tree(data, "data")
    for dtype in {leaf.dtype for leaf in jax.tree.leaves(data)}:
        with np.errstate(invalid="ignore"):
            if dtype.kind in "biu" and np.array(fill).astype(dtype) != fill:
                raise ValueError(f"fill={fill} does not fit data of type {dtype}")
    lengths = read_indices(lengths, "lengths")
    require_episode_vectors(lengths, weights=None)
    if starts is not None:
        starts = read_indices(starts, "starts")
        if starts.shape != lengths.shape:
            raise ValueError(f"starts must have shape {lengths.shape}, got {starts.shape}")
        if len(sizes := {leaf.shape[0] for leaf in jax.tree.leaves(data)}) > 1:
            raise ValueError(f"the arrays of a ring must be equally long, got lengths {sizes}")
    episode_count = lengths.size
    # Arrays on the host are padded, as in `sample_segments`, so a growing list seldom compiles.
    lengths, starts = jax.tree.map(
        lambda x: pad_episodes(x) if isinstance(x, np.ndarray) else x, (lengths, starts)
    )
    outcome = _gather(data, lengths, starts, episode_count, segments, fill)
    return enforce("gather_segments", outcome, check)


@compiled()
def _gather(
    data: Any,
    lengths: Array,
    starts: Array | None,
    episode_count: Array,
    segments: Segments,
    fill: ArrayLike,
) -> tuple[Any, Report]:
    """Cut the windows from `data`, and report whether the arguments contradict each other."""
    capacity = functools.reduce(jax.core.min_dim, (leaf.shape[0] for leaf in jax.tree.leaves(data)))
    offsets = segments.start[:, None] + lax.iota(np.int32, segments.mask.shape[-1])
    length = gather_clipped(lengths, segments.episode)[:, None]
    mismatches = [~in_range(segments.episode, episode_count), segments.mask & (offsets >= length)]
    if starts is None:
        ends = prefix_sum(lengths)
        steps = gather_clipped(ends - lengths, segments.episode)[:, None] + offsets
        mismatches += [~in_range(ends, capacity + 1), lengths < 0]
    else:
        episode_start = gather_clipped(starts, segments.episode)[:, None]
        until_wrap = capacity - episode_start
        steps = jnp.where(offsets < until_wrap, episode_start + offsets, offsets - until_wrap)
        # Only the episodes that were drawn are checked, as a ring's unused slots may hold anything.
        mismatches += [~in_range(episode_start, capacity), length > capacity]

    def cut_windows(leaf: Array) -> Array:
        mask = jnp.expand_dims(segments.mask, range(2, leaf.ndim + 1))
        return jnp.where(mask, gather_clipped(leaf, steps), jnp.asarray(fill, leaf.dtype))

    faults = [fault_where(bad, Fault.MISMATCHED_DATA) for bad in mismatches]
    return jax.tree.map(cut_windows, data), report_worst(*faults, preposition="")
