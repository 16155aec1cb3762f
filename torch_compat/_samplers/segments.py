"""Windows from episodes, which may grow while the sampler runs."""

from typing import Any, NamedTuple

import numpy as np
import torch

from jaxsample import streams
from jaxsample._interop import (
    LIVE_CHUNKING,
    MAX_EPOCH_LENGTH,
    WindowSource,
    WindowSpec,
    read_array,
    read_episodes,
    require_one_weight_each,
    windows_kernel,
)
from torch_compat._addressing.seeds import SeedLike
from torch_compat._addressing.shards import ShardSpec
from torch_compat._addressing.state import digest
from torch_compat._bridge.dlpack import to_host
from torch_compat._bridge.runtime import on_private_cpu
from torch_compat._reading.orders import Order
from torch_compat._reading.reader import Reader
from torch_compat._samplers.fixed import FixedSampler
from torch_compat._tuning import SEGMENTS_PER_LOOKUP


class Segment(NamedTuple):
    """The steps `[start, stop)` of an episode. Those outside the episode are padding."""

    episode: int
    start: int
    stop: int


class SegmentSampler(FixedSampler[Segment]):
    """An endless stream of `Segment`s from episodes that grow: see `js.sample_segments`.

    A function is called for each batch or, without `batched`, for every 64 segments. A resume
    restores the position in the random stream, so equal lengths give the same segments again.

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
    _fixed: "_SegmentOrder"

    def __init__(
        self,
        lengths: Any,
        window: int,
        generator: torch.Generator | None = None,
        *,
        mode: str = "overhang",
        weights: Any = None,
        buckets: Any = None,
        own_episodes: bool = False,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        self._fixed = _SegmentOrder(lengths, window, mode, weights, buckets, bool(own_episodes))
        self._check_shard(ShardSpec())

    def _check_shard(self, shard: ShardSpec) -> None:
        if not self._fixed.grows:
            self._fixed.weigh(shard)


class _SegmentOrder(Order):
    chunking = LIVE_CHUNKING

    def __init__(
        self, lengths: Any, window: int, mode: str, weights: Any, buckets: Any, own_episodes: bool
    ) -> None:
        self._spec, self._own_episodes = WindowSpec.read(window, mode), own_episodes
        self._lengths, self._weights, self._buckets = map(_snapshot, (lengths, weights, buckets))
        self.grows = callable(lengths) or callable(weights)
        super().__init__(
            streams.Uniform(0, 1, MAX_EPOCH_LENGTH),
            sampler="SegmentSampler",
            window=self._spec.window,
            mode=mode,
            own_episodes=own_episodes,
            lengths=_name_of(self._lengths),
            weights=_name_of(self._weights),
            buckets=_name_of(self._buckets),
        )

    def block_size(self, batch_size: int | None) -> int:
        return (batch_size or SEGMENTS_PER_LOOKUP) if self.grows else self.chunking.size

    def weigh(self, shard: ShardSpec) -> WindowSource:
        lengths, weights = (
            _snapshot(x()) if callable(x) else x for x in (self._lengths, self._weights)
        )
        own = slice(shard.rank, None, shard.replicas) if self._own_episodes else slice(None)
        require_one_weight_each(lengths, weights)
        lengths, weights = lengths[own], weights if weights is None else weights[own]
        episodes = read_episodes(lengths, weights, self._buckets, self._spec)
        place = f", among those of rank {shard.rank} of {shard.replicas}" if own.step else ""
        with on_private_cpu():
            return WindowSource.build(episodes, self._spec, place)

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        rows = reader.read(windows_kernel, first, count, self.weigh(shard)).astype(np.int64)
        if self._own_episodes:
            rows[:, 0] = rows[:, 0] * shard.replicas + shard.rank
        return rows

    def as_python(self, items: np.ndarray) -> list[Any]:
        return list(map(Segment._make, items.tolist()))


def _name_of(value: Any) -> str:
    if value is None:
        return "none"
    return "live" if callable(value) else digest(value)


def _snapshot(value: Any) -> Any:
    return value if value is None or callable(value) else np.array(read_array(to_host(value)))
