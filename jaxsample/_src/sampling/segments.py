"""Drawing fixed-length windows from episodes, for world models and sequence RL.

A window is drawn in two stages. The first chooses an episode by descending a tree of sums over the
episodes' weights. The second chooses the window's start from a uniform step of that episode and a
uniform offset, as the mode says. `gather_segments` then cuts the windows out of the data.

The episode is as exact as any draw from `algorithms.tree_descent`. The step and the offset each
come from 64 random bits, so they are uniform to within 2**-64.

Each call builds the tree in O(episodes). A window then costs O(log episodes) to draw, and O(window)
to mask.
"""

import dataclasses
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.tree_descent import WeightTree, build_tree, draw_by_descent
from jaxsample._src.backend import tuning
from jaxsample._src.backend.buffers import materialize
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import counters, gather_clipped, in_range, padded_size
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.checks.enforce import Check, enforce
from jaxsample._src.checks.faults import BAD_INDEX, Fault, Report, fault_where, report_worst
from jaxsample._src.inputs.arguments import read_count, read_length
from jaxsample._src.inputs.arrays import locate_index, read_array, read_indices
from jaxsample._src.inputs.weights_and_logits import read_reals, read_weights
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import Purpose, Seed, random_words, seed_of
from jaxsample._src.numerics.rescaled_weights import Weights
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.numerics.variates import scale_fraction
from jaxsample._src.types import AnyArray, ArrayInput

_MODES = "overhang", "overhang_start", "inside"
_MAX_LENGTH = 2**30


@exportable
class Segments(NamedTuple):
    """Windows `[start, stop)` of one length, which may reach past their episodes.

    Attributes:
        episode: `[batch]`, int32.
        start: `[batch]`, negative where the window begins before its episode.
        stop: `[batch]`.
        mask: `[batch, window]`, true for the steps that lie in the episode.
    """

    episode: Array
    start: Array
    stop: Array
    mask: Array


def sample_segments(
    key: Array,
    lengths: ArrayInput,
    batch_size: int,
    window: int,
    *,
    mode: str = "overhang",
    weights: ArrayInput | None = None,
    buckets: ArrayInput | None = None,
    check: Check = True,
) -> Segments:
    """Draw `batch_size` windows of `window` steps from episodes of the given lengths.

    By default episodes are drawn in proportion to their length. Empty ones are never drawn, so
    `lengths` may be a fixed-size buffer with zeros in its unused slots, which compiles only once.

    Args:
        key: A PRNG key, typed or raw.
        lengths: The number of steps in each episode, oldest first. Each must be below 2**30.
        batch_size: How many windows to draw.
        window: The number of steps in a window.
        mode: The first two modes draw a step t of the episode and an offset o below `window`.
            "overhang" starts at `t - o`, and may reach past both ends. "overhang_start" stops at
            `min(length, t + 1 + o)`, which makes the last window more likely than the others.
            "inside" draws only whole windows, by default all equally likely.
        weights: A weight for each episode, in place of its length.
        buckets: Weights for equal-sized groups of episodes, oldest first. Episodes that are left
            over join the last group, and empty episodes at the end of `lengths` are not counted.
            A group's weight is spread evenly over those of its episodes that can be drawn. With
            fewer episodes than buckets, episodes are drawn by length.
        check: Raise on bad values. Without it, every `episode` is then `iinfo(int32).max`.

    Examples:
        >>> segments = js.sample_segments(jax.random.key(0), [0, 3, 2], 2, 3, mode="inside")
        >>> segments.episode, segments.start
        (Array([1, 1], dtype=int32), Array([0, 0], dtype=int32))
    """
    spec = WindowSpec.read(window, mode)
    episodes = read_episodes(lengths, weights, buckets, spec)
    outcome = _sample(key, episodes, read_length(batch_size, "batch_size"), spec)
    return enforce("sample_segments", outcome, check, episodes.locate)


class WindowSpec(NamedTuple):
    """The static arguments of `sample_segments`: the length of a window, and the mode."""

    window: int
    mode: str

    @classmethod
    def read(cls, window: int, mode: str) -> "WindowSpec":
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {', '.join(_MODES)}, got {mode!r}")
        return cls(read_count(window, "window", 1, _MAX_LENGTH), mode)

    @property
    def min_length(self) -> int:
        """The length of the shortest episode that can be drawn."""
        return self.window if self.mode == "inside" else 1


class Episodes(NamedTuple):
    """The episodes' lengths, and at most one of the two ways to weight them."""

    lengths: Any  # int32; it may be a NumPy array until it enters a compiled function
    weights: Weights | None
    buckets: Weights | None

    def locate(self, fault: Fault) -> str:
        """Return the part of an error message that says where `fault` lies."""
        if fault == Fault.LENGTH_RANGE:
            return locate_index(self.lengths, _MAX_LENGTH)
        given = self.weights or self.buckets
        return "" if fault == Fault.NO_WINDOW or given is None else given.locate(fault)


def read_episodes(
    lengths: ArrayInput, weights: ArrayInput | None, buckets: ArrayInput | None, spec: WindowSpec
) -> Episodes:
    """Read the arguments that describe the episodes.

    Arrays on the host are padded with empty episodes, so that a growing list seldom compiles again.
    """
    if weights is not None and buckets is not None:
        raise TypeError("pass weights= or buckets=, not both")
    lengths = read_indices(lengths, "lengths")
    weights = None if weights is None else read_reals(weights, "weights")
    require_episode_vectors(lengths, weights)
    # Weights on the host are filtered by length below, and an empty array must be padded.
    needs_host = isinstance(weights, np.ndarray) or not lengths.size
    if needs_host and not isinstance(lengths, jax.core.Tracer):
        lengths = np.asarray(lengths)
    if isinstance(lengths, np.ndarray) and not isinstance(weights, Array):
        lengths = pad_episodes(lengths)
        if weights is not None:
            # This must come before the weights are narrowed to float32. Otherwise a huge weight
            # on an episode that cannot be drawn would set the scale, and the rest could underflow.
            weights = _zero_short_episodes(np, pad_episodes(weights), lengths, spec)
    buckets = None if buckets is None else read_array(buckets)
    if buckets is not None and buckets.ndim != 1:
        raise ValueError(f"buckets must be a vector, got shape {buckets.shape}")
    return Episodes(lengths, *(x if x is None else read_weights(x) for x in (weights, buckets)))


def pad_episodes(values: np.ndarray) -> np.ndarray:
    """Append zeros to a vector that has a value for each episode, up to one of a few lengths."""
    capacity = max(tuning.MIN_EPISODE_CAPACITY, padded_size(len(values)))
    return np.pad(values, (0, capacity - len(values)))


def require_episode_vectors(lengths: AnyArray, weights: AnyArray | None) -> None:
    """Raise unless `lengths` is a vector and `weights`, if given, has the same shape."""
    if lengths.ndim != 1:
        raise ValueError(f"lengths must be a vector, got shape {lengths.shape}")
    if weights is not None and weights.shape != lengths.shape:
        raise ValueError(f"weights must have shape {lengths.shape}, got {weights.shape}")


def _zero_short_episodes(
    xp: ModuleType, weights: AnyArray, lengths: AnyArray, spec: WindowSpec
) -> AnyArray:
    """Set the weights of episodes that are too short to draw to zero. `xp` is `np` or `jnp`.

    Negative, infinite and NaN weights are kept, so that they are still reported.
    """
    return xp.where((lengths < spec.min_length) & (weights >= 0) & xp.isfinite(weights), 0, weights)


@compiled("batch_size", "spec")
def _sample(
    key: Array, episodes: Episodes, batch_size: int, spec: WindowSpec
) -> tuple[Segments, Report]:
    position = uint64.from_word(counters((batch_size,)))
    tree, report = weigh_episodes(episodes, spec)
    episode, start = draw_windows(seed_of(key), tree, episodes.lengths, position, spec)
    steps = start[:, None] + lax.iota(np.int32, spec.window)
    mask = in_range(steps, gather_clipped(episodes.lengths, episode)[:, None]) & report.is_clean
    episode = jnp.where(report.is_clean, episode, BAD_INDEX)
    return Segments(episode, start, start + spec.window, mask), report


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StepCounts(Weights):
    """The default weights: how many steps `draw_windows` can choose in each episode.

    `values` holds the lengths. Converting them as they are read saves a pass over them.
    """

    min_length: int = dataclasses.field(default=1, metadata={"static": True})

    def mass(self, row_max: Array) -> Array:
        """A bad length gives -inf. The total then reveals it, so no separate check is needed."""
        counts = jnp.maximum(self.values - (self.min_length - 1), 0).astype(np.float32)
        return jnp.where(in_range(self.values, _MAX_LENGTH), counts, -np.inf)


def weigh_episodes(episodes: Episodes, spec: WindowSpec) -> tuple[WeightTree, Report]:
    """Return a tree of the episodes' weights, and a report of any bad length or weight."""
    lengths, weights, buckets = lax.stop_gradient(episodes)
    tree = build_tree(_StepCounts(lengths, min_length=spec.min_length))
    faults = [fault_where(tree.total < 0, Fault.LENGTH_RANGE)]
    if weights is not None:
        tree = build_tree(Weights(_zero_short_episodes(jnp, weights.values, lengths, spec)))
    elif buckets is not None:
        bucket_tree = build_tree(buckets)
        bucket_masses = buckets.mass(bucket_tree.row_max)
        step_counts = tree.weights.mass(tree.row_max).clip(min=0)
        tree = build_tree(Weights(_weights_from_buckets(lengths, bucket_masses, spec, step_counts)))
        faults.append(bucket_tree.faults())
    return tree, report_worst(fault_where(tree.total == 0, Fault.NO_WINDOW, tree.faults()), *faults)


def _weights_from_buckets(
    lengths: Array, buckets: Array, spec: WindowSpec, fallback: Array
) -> Array:
    """Spread each bucket's mass evenly over the drawable episodes of its group.

    With fewer episodes than buckets, the result is the weights `fallback`.
    """
    episodes = lax.iota(np.int32, lengths.size)
    episode_count = jnp.where(lengths > 0, episodes + 1, 0).max()  # up to the last non-empty one
    group_size = episode_count // buckets.size
    groups = jnp.minimum(episodes // jnp.maximum(group_size, 1), buckets.size - 1)
    drawable = lengths >= spec.min_length
    drawable_counts = jax.ops.segment_sum(drawable.astype(np.int32), groups, buckets.size)
    mass_per_episode = buckets / jnp.maximum(drawable_counts, 1).astype(np.float32)
    masses = jnp.where(drawable, gather_clipped(mass_per_episode, groups), 0)
    return jnp.where(group_size > 0, masses, fallback)


def draw_windows(
    seed: Seed, tree: WeightTree, lengths: Array, position: Wide, spec: WindowSpec
) -> tuple[Array, Array]:
    """Return an episode, and the start of a window in it, for each 64-bit `position`.

    A position is the window's number in the sequence of draws. It addresses the random words, so
    a window does not depend on which others are drawn with it.
    """
    episode = draw_by_descent(tree, seed, position)
    length = gather_clipped(lengths, episode)
    words = random_words(seed, Purpose.WINDOW, *position)
    step = scale_fraction(words[0], words[1], length - (spec.min_length - 1))[0].astype(np.int32)
    offset = scale_fraction(words[2], words[3], spec.window)[0].astype(np.int32)
    starts = {
        "overhang": step - offset,
        "overhang_start": jnp.minimum(length, step + 1 + offset) - spec.window,
        "inside": step,
    }
    return episode, materialize(starts[spec.mode])
