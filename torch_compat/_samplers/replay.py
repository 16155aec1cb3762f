"""Samplers over data that changes while they run."""

import base64
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from jaxsample import SumTree, _segments, _sum_tree, streams
from jaxsample._checks import enforce
from jaxsample._inputs import read_array, read_count
from jaxsample._mesh import compiled
from jaxsample._wide import Wide
from jaxsample.streams._base import MAX_LENGTH
from torch_compat import _trainers
from torch_compat._addressing.state import State, digest
from torch_compat._bridge.dlpack import as_tensor, to_host, to_torch
from torch_compat._bridge.runtime import on_cpu
from torch_compat._reading.batching import Batching
from torch_compat._reading.passes import Cursor, Progress
from torch_compat._reading.reader import Chunking, Reader
from torch_compat._samplers.base import Sampler


class Segment(NamedTuple):
    """The steps `[start, stop)` of an episode. Those outside the episode are padding."""

    episode: int
    start: int
    stop: int


class SegmentSampler(Sampler):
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

    _chunking = Chunking(256, 32, is_live=True)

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
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        self._rule = _segments.Rule.read(window, mode)
        self._own_episodes, self._is_endless = bool(own_episodes), True
        self._lengths, self._weights, self._buckets = map(_snapshot, (lengths, weights, buckets))
        self._define(
            lambda: streams.Uniform(0, 1, MAX_LENGTH),
            sampler="SegmentSampler",
            window=self._rule.window,
            mode=mode,
            own_episodes=self._own_episodes,
            lengths=_name_of(self._lengths),
            weights=_name_of(self._weights),
            buckets=_name_of(self._buckets),
        )
        self._check_fixed_episodes()

    def _take_share(self, replicas: int | None, rank: int | None, pad: bool, drop: bool) -> None:
        super()._take_share(replicas, rank, pad, drop)
        self._check_fixed_episodes()

    def _check_fixed_episodes(self) -> None:
        if self._is_fixed():
            self._weigh()

    def _is_fixed(self) -> bool:
        return not (callable(self._lengths) or callable(self._weights))

    def _block(self, batching: Batching | None) -> int:
        if self._is_fixed():
            return self._chunking.size
        return batching.size if batching else 64

    def _weigh(self) -> "_Windows":
        lengths, weights = (
            _snapshot(x()) if callable(x) else x for x in (self._lengths, self._weights)
        )
        own = slice(self.rank, None, self.num_replicas) if self._own_episodes else slice(None)
        _segments.require_one_each(lengths, weights)
        lengths, weights = lengths[own], weights if weights is None else weights[own]
        episodes = _segments.read_episodes(lengths, weights, self._buckets, self._rule)
        place = f", among those of rank {self.rank} of {self.num_replicas}" if own.step else ""
        with on_cpu():
            tree = enforce(_weigh(episodes, self._rule), True, lambda f: episodes.locate(f) + place)
        return _Windows(tree, episodes.lengths, self._rule)

    def _read(self, reader: Reader, first: int, count: int) -> np.ndarray:
        rows = reader.read(_draw_windows, first, count, self._weigh()).astype(np.int64)
        if self._own_episodes:
            rows[:, 0] = rows[:, 0] * self.num_replicas + self.rank
        return rows

    def _as_python(self, items: np.ndarray) -> list[Any]:
        return list(map(Segment._make, items.tolist()))


def _name_of(value: Any) -> str:
    if value is None:
        return "none"
    return "live" if callable(value) else digest(value)


def _snapshot(value: Any) -> Any:
    return value if value is None or callable(value) else np.array(read_array(to_host(value)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Windows:
    tree: Any
    lengths: Any
    rule: _segments.Rule = dataclasses.field(metadata={"static": True})


_weigh = compiled("rule")(_segments.weigh)


def _draw_windows(windows: _Windows, opened: Any, position: Wide) -> Array:
    episode, start = _segments.draw(
        opened[0], windows.tree, windows.lengths, position, windows.rule
    )
    return jnp.stack([episode, start, start + windows.rule.window], axis=-1)


class PrioritizedSampler(Sampler):
    """Draws in proportion to `priorities ** alpha`, which `update` changes: see `js.SumTree`.

    Each index or batch is drawn with the priorities of that moment; a loader with workers draws
    a few batches ahead. Shards and batched forms in one process share the priorities. The saved
    state holds them all, so it takes O(n). Call `update` from the thread that iterates.

    Args:
        priorities: A priority for each item. Zero is never drawn, so a buffer can start as zeros.
        num_samples: Draws in an epoch; by default, the number of items.
        generator: A source for the seed.
        alpha: The exponent of the priorities.
        strata: Stratify each run of this many draws, such as a global batch.
        seed: Any Python integer, or a JAX key.

    Examples:
        >>> sampler = tc.PrioritizedSampler(torch.zeros(3), seed=0)
        >>> sampler.update([2], [0.5])
        >>> list(sampler)
        [2, 2, 2]
    """

    _chunking = Chunking(256, 32, is_live=True)

    def __init__(
        self,
        priorities: Any,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        alpha: float = 1.0,
        strata: int = 1,
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        self._strata = read_count(strata, "strata", 1)
        self._store = _Priorities(to_host(priorities), float(alpha))
        size = len(self._store.values)
        self._define(
            lambda: streams.Uniform(0, size, num_samples),
            sampler="PrioritizedSampler",
            size=size,
            alpha=float(alpha),
            strata=self._strata,
        )

    @property
    def priorities(self) -> torch.Tensor:
        """A float64 copy of the current priorities."""
        return as_tensor(self._store.values)

    def update(self, indices: Any, priorities: Any) -> None:
        """Set priorities in O(log n) each. Of repeats the last wins; an error sets none."""
        self._store.update(to_host(indices), to_host(priorities))

    def importance_weights(self, indices: Any, beta: float) -> torch.Tensor:
        """`p ** -beta` for a batch, by the current priorities, divided by the largest in it."""
        with on_cpu():
            weights = to_torch(self._store.tree.importance_weights(to_host(indices), beta))
        return weights.to(indices.device) if isinstance(indices, torch.Tensor) else weights

    def _read(self, reader: Reader, first: int, count: int) -> np.ndarray:
        drawn = reader.read(_draw_priorities, first, count, _Strata(self._store.tree, self._strata))
        if drawn[0] >= len(self._store.values):
            raise ValueError("priorities are all zero: update some before drawing")
        return drawn

    def _begin(self, progress: Progress, loaded: Cursor | None) -> tuple[Cursor, Cursor]:
        self._store.passes.add(progress)
        return super()._begin(progress, loaded)

    def _changing(self) -> State:
        _trainers.refuse_stale_snapshots()
        return {"priorities": base64.b64encode(self._store.values.astype("<f8").data).decode()}

    def _restore(self, state: State) -> Cursor:
        cursor = super()._restore(state)
        self._store.replace(np.frombuffer(base64.b64decode(state["priorities"]), "<f8"))
        return cursor


class _Priorities:
    """The values on the host, and their tree, which is updated in place."""

    def __init__(self, values: Any, alpha: float) -> None:
        self.alpha = alpha
        self.passes: weakref.WeakSet[Progress] = weakref.WeakSet()
        self.replace(values)

    def replace(self, values: Any) -> None:
        with on_cpu():
            self.tree = SumTree.build(weights=values, alpha=self.alpha)
        self.values = np.array(values, np.float64)
        self._discard_early_draws()

    def update(self, indices: Any, values: Any) -> None:
        with on_cpu():
            self.tree = _update_in_place(self.tree, *self.tree._read_update(indices, values, True))
        self.values[np.asarray(indices, np.intp)] = values
        self._discard_early_draws()

    def _discard_early_draws(self) -> None:
        for progress in self.passes:
            progress.discard_unread()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _Priorities, (self.values, self.alpha)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Strata:
    tree: SumTree
    count: int = dataclasses.field(metadata={"static": True})


def _draw_priorities(strata: _Strata, opened: Any, position: Wide) -> Array:
    return _sum_tree.draw(strata.tree, opened[0], position, strata.count)


_update_in_place = jax.jit(_sum_tree.updated, donate_argnums=0)
