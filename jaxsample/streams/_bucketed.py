"""Batches of similar length under a budget of padded tokens."""

from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.feistel_shuffle import cycle_seed, shuffle, shuffle_int32
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.export import exportable
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import read_indices
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import seed_of
from jaxsample._src.numerics.uint64 import Wide
from jaxsample.streams._balanced import group_by_class
from jaxsample.streams._base import Stream
from jaxsample.streams._steps import BatchLayout, Step, find_slots

Count = TypeVar("Count", int, Array)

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

    Batches differ in size, so read them with `take`: `batch` raises. A position is a whole batch.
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

    static = ("shapes", "_gives_numbers")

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
        self._gives_numbers = False

    def batch_numbers(self) -> "Bucketed":
        """This stream, with a `batch` whose indices are the numbers of batches, not of items.

        Its `batch(step, 1, settings=...)` gives the settings and a key for the batch that
        `take(step)` gives.
        """
        return self._with(_gives_numbers=True)

    def _require_item_indices(self) -> None:
        if not self._gives_numbers:
            raise TypeError(
                "a Bucketed stream's indices number its batches, not its items. For the items, "
                "call take(step), or in torch use BucketBatchSampler. For the numbers, or for "
                "settings and keys, read stream.batch_numbers()"
            )

    def at(self, prepared: Array, position: Wide) -> Array:
        """One of the largest batches comes last, so that spare ranks can share it."""
        others = uint64.from_word(jnp.maximum(self._length.low - 1, 1))
        number = shuffle(seed_of(prepared), others, position).low.astype(np.int32)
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
        layout = BatchLayout.read(1, num_replicas)
        return _take(self, Step.read(step, num_replicas, rank), layout)

    def _items_of(
        self, key: Array, number: Array, first_slot: Array | int = 0, stride: Array | int = 1
    ) -> BucketBatch:
        """The items of each numbered batch, or every `stride`-th one from `first_slot` on."""
        bucket = (number[..., None] >= self._first_batches).sum(-1, dtype=np.int32) - 1
        sizes = np.array([size for size, _ in self.shapes], np.int32)
        size, count, start, first_batch = (
            gather_clipped(jnp.asarray(part), bucket)[..., None]
            for part in (sizes, self._counts, self._starts, self._first_batches)
        )
        steps = lax.iota(np.int32, sizes.max()) * jnp.expand_dims(stride, -1)
        slots = jnp.expand_dims(first_slot, -1) + steps
        places = (number[..., None] - first_batch) * size + slots
        mask = (slots < size) & (places < count)
        seed = cycle_seed(seed_of(key), uint64.from_word(0), bucket[..., None])
        offsets = shuffle_int32(seed, count, jnp.where(mask, places, 0))
        return BucketBatch(
            gather_clipped(jnp.asarray(self._members), start + offsets), mask, bucket
        )


def share_last_batch(
    position: Count, rank: Count, replicas: int, length: Count, width: int, may_be_empty: bool
) -> tuple[Count, Count]:
    """The slots of its batch that a rank reads, as the first slot and a stride.

    The epoch's last batch is dealt out between the rank that it falls to and all later ranks of
    that step, which would otherwise be idle. Any earlier batch is read whole.

    Args:
        position: Where the rank stands in the epoch. For an idle rank, this is past the end.
        rank: The rank's number.
        replicas: The number of ranks.
        length: The number of batches in an epoch.
        width: The number of items in the last batch.
        may_be_empty: What happens if more ranks share the batch than it has items. With a mask,
            the spare ranks can go empty. A DataLoader cannot, so there they repeat an item.
    """
    turn = position - (length - 1)  # 0 for the rank that the last batch falls to
    is_shared, sharers = turn >= 0, replicas - (rank - turn)
    first_slot = turn if may_be_empty else turn % width
    return is_shared * first_slot, 1 + is_shared * (sharers - 1)


@compiled("layout")
def _take(stream: Bucketed, step: Step, layout: BatchLayout) -> BucketBatch:
    slots, length = find_slots(step, layout, stream._length), stream._length.low.astype(np.int32)
    unwrapped = slots.laps.low * stream._length.low + slots.position.low
    position, replicas = unwrapped.astype(np.int32)[..., 0], layout.replicas
    width = max(size for size, _ in stream.shapes)
    share = share_last_batch(
        position, position % replicas, replicas, length, width, may_be_empty=True
    )
    key = stream._prepare_epoch(slots.epoch).prepared
    numbers = stream.at(key, uint64.from_word(jnp.minimum(position, length - 1)))
    batch = stream._items_of(key, numbers, *share)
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
