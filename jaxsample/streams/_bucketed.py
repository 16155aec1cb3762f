"""Batches of similar length under a budget of padded tokens."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample import _bits, _shuffle, _wide
from jaxsample._export import exportable
from jaxsample._inputs import MAX_ITEMS, pick, read_count, read_indices
from jaxsample._mesh import compiled
from jaxsample._wide import Wide
from jaxsample.streams._balanced import group_by_class
from jaxsample.streams._base import Stream
from jaxsample.streams._steps import Layout, Step, find_slots

_CANDIDATES = 1024  # bounds the search for boundaries, which is quadratic


@exportable
class BucketBatch(NamedTuple):
    """A batch in a fixed number of slots.

    Attributes:
        indices: The items, then valid padding.
        mask: True for the items.
        bucket: Which of `Bucketed.shapes` holds them.
    """

    indices: Array
    mask: Array
    bucket: Array


class Bucketed(Stream):
    """Each item once an epoch, in batches whose count times longest length fits `max_tokens`.

    A position is a whole batch, and its index is the batch's number. Read it with `take`.
    Bucket boundaries are those that waste the fewest tokens.

    Args:
        key: A PRNG key, or any Python integer.
        lengths: The concrete length of each item.
        max_tokens: The budget for a batch, padding included.
        num_buckets: The most buckets, and so the most shapes to compile.
        max_batch_size: A limit on the items in a batch.

    Attributes:
        shapes: Each bucket's (batch size, padded length).

    Examples:
        >>> js.streams.Bucketed(0, [2, 9, 3, 10, 3], max_tokens=10, num_buckets=2).shapes
        ((3, 3), (1, 10))
    """

    static = ("shapes",)

    def __init__(
        self,
        key: Array | int,
        lengths: Any,
        max_tokens: int,
        *,
        num_buckets: int = 16,
        max_batch_size: int | None = None,
    ) -> None:
        budget = read_count(max_tokens, "max_tokens", 1, MAX_ITEMS - 1)
        lengths = _read_lengths(lengths, budget)
        bounds = _choose_bounds(lengths, read_count(num_buckets, "num_buckets", 1))
        self._members, counts = group_by_class(np.searchsorted(bounds, lengths))
        most = (
            MAX_ITEMS if max_batch_size is None else read_count(max_batch_size, "max_batch_size", 1)
        )
        sizes = np.minimum(budget // bounds, counts).clip(max=most)
        batches = -(-counts // sizes)
        super().__init__(key, int(batches.sum()))
        self.shapes = tuple(zip(sizes.tolist(), bounds.tolist(), strict=True))
        self._counts, self._starts, self._first_batches = np.array(
            [counts, counts.cumsum() - counts, batches.cumsum() - batches], np.int32
        )
        self._largest = self._first_batches[sizes.argmax()]

    def at(self, prepared: Array, position: Wide) -> Array:
        """One of the largest batches comes last, so that spare ranks can share it."""
        others = _wide.widen(jnp.maximum(self._length.low - 1, 1))
        number = _shuffle.shuffle(_bits.seed_of(prepared), others, position).low.astype(np.int32)
        return jnp.where(
            position.low == self._length.low - 1, self._largest, number + (number >= self._largest)
        )

    def take(
        self, step: Array | int, *, num_replicas: int | None = None, rank: Array | int | None = None
    ) -> BucketBatch:
        """The batch for a step, for one rank or for all. The arguments are as in `batch`.

        All ranks get `steps_per_epoch(1, num_replicas)` batches an epoch, because the ranks that
        the last step would leave idle share its last batch.
        """
        layout = Layout.read(1, num_replicas)
        return _take(self, Step.read(step, num_replicas, rank), layout)

    def _fill(
        self, key: Array, number: Array, piece: Array | int = 0, pieces: Array | int = 1
    ) -> BucketBatch:
        """The items of each numbered batch, or every `pieces`-th of them from `piece` on."""
        bucket = (number[..., None] >= self._first_batches).sum(-1, dtype=np.int32) - 1
        sizes = np.array([size for size, _ in self.shapes], np.int32)
        size, count, start, first_batch = (
            pick(jnp.asarray(part), bucket)[..., None]
            for part in (sizes, self._counts, self._starts, self._first_batches)
        )
        first, stride = jnp.expand_dims(piece, -1), jnp.expand_dims(pieces, -1)
        slots = first + lax.iota(np.int32, sizes.max()) * stride
        places = (number[..., None] - first_batch) * size + slots
        mask = (slots < size) & (places < count)
        seed = _shuffle.lap_seed(_bits.seed_of(key), _wide.widen(0), bucket[..., None])
        offsets = _shuffle.shuffle_narrow(seed, count, jnp.where(mask, places, 0))
        return BucketBatch(pick(jnp.asarray(self._members), start + offsets), mask, bucket)


@compiled("layout")
def _take(stream: Bucketed, step: Step, layout: Layout) -> BucketBatch:
    slots, length = find_slots(step, layout, stream._length), stream._length.low.astype(np.int32)
    # Ranks at or past the epoch's last batch each get a piece of it.
    place = (slots.laps.low * stream._length.low + slots.position.low).astype(np.int32)[..., 0]
    piece = place - (length - 1)
    pieces = jnp.where(piece >= 0, layout.replicas - (length - 1) % layout.replicas, 1)
    _, key = stream._open(slots.epoch)
    numbers = stream.at(key, _wide.widen(jnp.minimum(place, length - 1)))
    batch = stream._fill(key, numbers, jnp.maximum(piece, 0), pieces)
    return batch._replace(mask=batch.mask & slots.is_real)


def _read_lengths(value: Any, budget: int) -> np.ndarray:
    lengths = np.asarray(read_indices(value, "lengths"))
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"lengths must be a non-empty vector, got shape {lengths.shape}")
    if (bad := (lengths < 0) | (lengths > budget)).any():
        item = bad.argmax()
        raise ValueError(
            f"item {item} has length {np.asarray(value)[item]}, outside 0 to max_tokens = {budget}"
        )
    return np.maximum(lengths, 1)


def _choose_bounds(lengths: np.ndarray, count: int) -> np.ndarray:
    """The upper ends of the buckets that pad least, by dynamic programming."""
    ends, counts = np.unique(lengths, return_counts=True)
    below = counts.cumsum()
    if len(ends) > _CANDIDATES:  # keep some by share of the items, and some by length
        by_share = np.searchsorted(below, np.linspace(1, below[-1], _CANDIDATES // 2))
        by_length = np.searchsorted(ends, np.geomspace(ends[0], ends[-1], _CANDIDATES // 2))
        kept = np.union1d(by_share, by_length.clip(max=len(ends) - 1))
        ends, below = ends[kept], below[kept]
    if len(ends) <= count:
        return ends
    # tokens[i, j]: one bucket for the items above ends[i] and up to ends[j].
    tokens = np.where(
        np.tri(len(ends), dtype=bool), np.inf, (below - below[:, None]) * ends.astype(float)
    )
    best, previous = below * ends.astype(float), []
    for _ in range(count - 1):
        totals = best[:, None] + tokens
        best = totals.min(axis=0)
        previous.append(totals.argmin(axis=0))
    chosen = [len(ends) - 1]
    for choices in reversed(previous):
        chosen.append(choices[chosen[-1]])
    return ends[chosen[::-1]]
