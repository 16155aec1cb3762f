"""`SegmentSampler`, which draws windows of steps from episodes that may grow while it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from jaxsample import streams
from jaxsample._interop import (
    LIVE_CHUNKING,
    MAX_EPOCH_LENGTH,
    ArrayInput,
    WindowSource,
    WindowSpec,
    read_array,
    read_episodes,
    require_episode_vectors,
    windows_kernel,
)
from torch_compat._bridge.dlpack import to_host
from torch_compat._bridge.runtime import on_private_cpu
from torch_compat._iteration.orders import PLACEHOLDER_SEED, Order
from torch_compat._iteration.reader import Reader
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._sampler_state.state import digest
from torch_compat._samplers.fixed_order import FixedSampler
from torch_compat._tuning import SEGMENTS_PER_LOOKUP


class Segment(NamedTuple):
    """The steps `[start, stop)` of an episode. Those outside the episode are padding."""

    episode: int
    start: int
    stop: int


class SegmentSampler(FixedSampler[Segment]):
    """An endless stream of `Segment`s from episodes that grow: see `js.sample_segments`.

    If `lengths` or `weights` is a function, it is called for each batch or, without `batched`, for
    every 64 segments. A resume restores the position in the random stream, so equal lengths give
    the same segments again.

    Args:
        lengths: The episodes' lengths, or a function that returns the current ones.
        window: The steps in a segment.
        generator: A source for the seed.
        mode: "overhang", "overhang_start" or "inside".
        weights: A weight for each episode, or a function that returns the current ones.
        buckets: Weights for equal groups of episodes, oldest first.
        own_episodes: Keep rank r to the episodes r, r + world, ..., for sharded storage.
        seed: Any Python integer, or a JAX key.
    """

    _is_endless = True
    _fixed_order: "_SegmentOrder"

    def __init__(
        self,
        lengths: ArrayInput | Callable[[], ArrayInput],
        window: int,
        generator: torch.Generator | None = None,
        *,
        mode: str = "overhang",
        weights: ArrayInput | Callable[[], ArrayInput] | None = None,
        buckets: ArrayInput | None = None,
        own_episodes: bool = False,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        self._fixed_order = _SegmentOrder(
            lengths, window, mode, weights, buckets, bool(own_episodes)
        )
        self._check_shard(ShardSpec())

    def _check_shard(self, shard: ShardSpec) -> None:
        # Weighing raises if the episodes are not valid. Live ones are checked as they are read.
        if not self._fixed_order.is_live:
            self._fixed_order.weigh_episodes(shard)


class _SegmentOrder(Order):
    """An order whose items are rows of (episode, start, stop).

    The stream only supplies the positions and the seed, and `windows_kernel` makes the draws.
    """

    chunking = LIVE_CHUNKING

    def __init__(
        self,
        lengths: ArrayInput | Callable[[], ArrayInput],
        window: int,
        mode: str,
        weights: ArrayInput | Callable[[], ArrayInput] | None,
        buckets: ArrayInput | None,
        own_episodes: bool,
    ) -> None:
        self._spec, self._own_episodes = WindowSpec.read(window, mode), own_episodes
        self._lengths, self._weights, self._buckets = map(_snapshot, (lengths, weights, buckets))
        self.is_live = callable(lengths) or callable(weights)
        super().__init__(
            streams.Uniform(PLACEHOLDER_SEED, 1, MAX_EPOCH_LENGTH),
            sampler="SegmentSampler",
            window=self._spec.window,
            mode=mode,
            own_episodes=own_episodes,
            lengths=_describe_argument(self._lengths),
            weights=_describe_argument(self._weights),
            buckets=_describe_argument(self._buckets),
        )

    def block_size(self, batch_size: int | None) -> int:
        return (batch_size or SEGMENTS_PER_LOOKUP) if self.is_live else self.chunking.size

    def weigh_episodes(self, shard: ShardSpec) -> WindowSource:
        """Return the episodes that this rank may currently draw from, with their weights."""
        lengths, weights = (
            _snapshot(x()) if callable(x) else x for x in (self._lengths, self._weights)
        )
        own = slice(shard.rank, None, shard.replicas) if self._own_episodes else slice(None)
        require_episode_vectors(lengths, weights)
        lengths = lengths[own]
        weights = None if weights is None else weights[own]
        episodes = read_episodes(lengths, weights, self._buckets, self._spec)
        error_suffix = f", among those of rank {shard.rank} of {shard.replicas}" if own.step else ""
        with on_private_cpu():
            return WindowSource.build(episodes, self._spec, error_suffix)

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        rows = reader.read(windows_kernel, first, count, self.weigh_episodes(shard)).astype(
            np.int64
        )
        if self._own_episodes:  # Convert this rank's episode numbers into global ones.
            rows[:, 0] = rows[:, 0] * shard.replicas + shard.rank
        return rows

    def as_python(self, items: np.ndarray) -> list[Any]:
        return list(map(Segment._make, items.tolist()))


def _describe_argument(value: np.ndarray | Callable[[], ArrayInput] | None) -> str:
    """Return what stands for an argument in a saved state."""
    if value is None:
        return "none"
    return "live" if callable(value) else digest(value)


def _snapshot(value: Any) -> Any:
    """Return a NumPy copy of an array. None and functions are returned as they are."""
    return value if value is None or callable(value) else np.array(read_array(to_host(value)))
