"""A stream of batches of items of similar length, under a budget of padded tokens.

The items are put into buckets by length, with boundaries that dynamic programming chooses to
minimise padding. Each bucket has one batch size, the largest that fits the limits. The batches of
all buckets are numbered consecutively. An epoch shuffles those numbers, and also shuffles the items
within each bucket before cutting it into batches.

Both shuffles are permutations, so an epoch holds each item exactly once. The boundaries are optimal
if there are at most `_MAX_CANDIDATE_BOUNDS` distinct lengths. Otherwise they are the best among
that many candidates or fewer.

Construction sorts the n lengths on the host, and searches in O(num_buckets * candidates**2) time.
An epoch needs no preparation. Reading a batch evaluates a shuffle once for each of its slots, and
every batch has as many slots as the largest.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsample._src.algorithms.feistel_shuffle import cycle_seed, shuffle, shuffle_int32
from jaxsample._src.backend.compilation import compiled
from jaxsample._src.backend.indexing import MAX_ITEMS, gather_clipped
from jaxsample._src.backend.jax_export import exportable
from jaxsample._src.inputs.arguments import read_count
from jaxsample._src.inputs.arrays import read_indices
from jaxsample._src.numerics import uint64
from jaxsample._src.numerics.philox import seed_of
from jaxsample._src.numerics.uint64 import Wide
from jaxsample._src.types import ArrayInput
from jaxsample.streams._balanced import group_by_class
from jaxsample.streams._base import Stream
from jaxsample.streams._step_positions import BatchLayout, StepAndRank, find_slots

Count = TypeVar("Count", int, Array)

# The search for bucket boundaries takes quadratic time, so it considers at most this many lengths.
_MAX_CANDIDATE_BOUNDS = 1024


@exportable
class BucketBatch(NamedTuple):
    """A batch in a fixed number of slots.

    Attributes:
        indices: The batch's items, followed by padding. The padding also holds valid indices.
        mask: True for the items, and False for the padding.
        bucket: The batch's bucket, as an index into `Bucketed.shapes`.
    """

    indices: Array
    mask: Array
    bucket: Array


class Bucketed(Stream):
    """Each item once an epoch, in batches of items of similar length.

    The number of items in a batch, times the longest length among them, is at most `max_tokens`.
    Each position of this stream is a whole batch. Batches differ in size, so read them with `take`;
    `batch` raises an error. The bucket boundaries are chosen to waste the fewest tokens on padding.

    Args:
        key: A PRNG key, or any Python integer.
        lengths: The concrete length of each item.
        max_tokens: The budget for a batch, padding included.
        num_buckets: A limit on the number of buckets, and so on the shapes to compile.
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
        lengths: ArrayInput,
        max_tokens: int,
        *,
        num_buckets: int = 16,
        max_batch_size: int | None = None,
    ) -> None:
        budget = read_count(max_tokens, "max_tokens", 1, MAX_ITEMS - 1)
        lengths = _read_lengths(lengths, budget)
        bounds = _choose_bounds(lengths, read_count(num_buckets, "num_buckets", 1))
        self._members, counts = group_by_class(np.searchsorted(bounds, lengths))
        size_limit = (
            MAX_ITEMS if max_batch_size is None else read_count(max_batch_size, "max_batch_size", 1)
        )
        sizes = np.minimum(budget // bounds, counts).clip(max=size_limit)
        batches = -(-counts // sizes)
        super().__init__(key, int(batches.sum()))
        self.shapes = tuple(zip(sizes.tolist(), bounds.tolist(), strict=True))
        # For each bucket: its number of items, its start in `_members`, and its first batch number.
        self._counts, self._starts, self._first_batches = np.array(
            [counts, counts.cumsum() - counts, batches.cumsum() - batches], np.int32
        )
        # The number of a batch of the largest size. A bucket's first batch is always full.
        self._largest = self._first_batches[sizes.argmax()]

    def batch_numbers(self) -> "Bucketed":
        """A copy of this stream on which `batch` works, and gives batch numbers as its indices.

        Call its `batch(step, 1, settings=...)`, with the same ranks as `take`, to get the settings
        and a key for the batch that `take(step)` returns.
        """
        # The marker is an empty pytree, so it survives `jit` and adds no array to a checkpoint.
        return self._with(_gives_numbers=())

    def steps_per_epoch(
        self, batch_size: int, num_replicas: int = 1, drop_last: bool = False
    ) -> int:
        """How many steps of `take` make one epoch. `batch_size` counts batches, so pass 1."""
        if batch_size != 1 and not hasattr(self, "_gives_numbers"):
            raise ValueError("take reads one whole batch a step: call steps_per_epoch(1, replicas)")
        return super().steps_per_epoch(batch_size, num_replicas, drop_last)

    def _require_item_indices(self) -> None:
        if not hasattr(self, "_gives_numbers"):
            raise TypeError(
                "a Bucketed stream's indices number its batches, not its items. For the items, "
                "call take(step), or in torch use BucketBatchSampler. For the numbers, or for "
                "settings and keys, read stream.batch_numbers()"
            )

    def at(self, prepared: Array, position: Wide) -> Array:
        """The number of the batch at each position.

        One of the largest batches always comes last, so that ranks that would be idle in the last
        step can share it. The other batches are shuffled, and their numbers skip over that one.
        """
        others = uint64.from_word(jnp.maximum(self._length.low - 1, 1))
        number = shuffle(seed_of(prepared), others, position).low.astype(np.int32)
        return jnp.where(
            position.low == self._length.low - 1, self._largest, number + (number >= self._largest)
        )

    def take(
        self, step: Array | int, *, num_replicas: int | None = None, rank: Array | int | None = None
    ) -> BucketBatch:
        """The batch for a step, for one rank or for all. The arguments are as in `batch`.

        Every rank gets `steps_per_epoch(1, num_replicas)` batches an epoch. If the last step has
        fewer batches than ranks, the epoch's last batch is split to give the other ranks a part.
        """
        layout = BatchLayout.read(1, num_replicas)
        return _take(self, StepAndRank.read(step, num_replicas, rank), layout)

    def _items_of(
        self, key: Array, number: Array, first_slot: Array | int = 0, stride: Array | int = 1
    ) -> BucketBatch:
        """The items of the batches with the given numbers, in the epoch whose key is `key`.

        A rank that shares a batch gets only every `stride`-th item, starting at `first_slot`.
        """
        bucket = (number[..., None] >= self._first_batches).sum(-1, dtype=np.int32) - 1
        sizes = np.array([size for size, _ in self.shapes], np.int32)
        size, count, start, first_batch = (
            gather_clipped(jnp.asarray(part), bucket)[..., None]
            for part in (sizes, self._counts, self._starts, self._first_batches)
        )
        steps = lax.iota(np.int32, sizes.max()) * jnp.expand_dims(stride, -1)
        slots = jnp.expand_dims(first_slot, -1) + steps
        # A place is a position in this epoch's shuffle of the bucket.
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
    """Which slots of its batch a rank reads, as the first slot and a stride.

    The epoch's last batch is dealt out between the rank that it falls to and all later ranks of
    that step, which would otherwise be idle. Any earlier batch is read whole.

    Args:
        position: The rank's position in the epoch. For an idle rank, this is past the end.
        rank: The rank's number.
        replicas: The number of ranks.
        length: The number of batches in an epoch.
        width: The number of items in the last batch.
        may_be_empty: Whether a rank may get no items, when more ranks share the batch than it has
            items. A mask can express that, but a DataLoader cannot. If False, such a rank repeats
            an item.
    """
    sharer = position - (length - 1)  # 0 for the rank that the last batch falls to, then 1, 2, ...
    is_shared, sharers = sharer >= 0, replicas - (rank - sharer)
    first_slot = sharer if may_be_empty else sharer % width
    # Multiplying by `is_shared` selects a value for both Python integers and traced arrays.
    return is_shared * first_slot, 1 + is_shared * (sharers - 1)


@compiled("layout")
def _take(stream: Bucketed, step: StepAndRank, layout: BatchLayout) -> BucketBatch:
    slots, length = find_slots(step, layout, stream._length), stream._length.low.astype(np.int32)
    # An idle rank's position must stay past the epoch's end, so the wrapping is undone.
    unwrapped = slots.wraps.low * stream._length.low + slots.position.low
    position, replicas = unwrapped.astype(np.int32)[..., 0], layout.replicas
    width = max(size for size, _ in stream.shapes)
    first_slot, stride = share_last_batch(
        position, position % replicas, replicas, length, width, may_be_empty=True
    )
    key = stream._prepare_epoch(slots.epoch).prepared
    numbers = stream.at(key, uint64.from_word(jnp.minimum(position, length - 1)))
    batch = stream._items_of(key, numbers, first_slot, stride)
    return batch._replace(mask=batch.mask & slots.is_valid)


def _read_lengths(value: ArrayInput, budget: int) -> np.ndarray:
    """The lengths as a checked vector on the host. A length of 0 counts as 1."""
    lengths = np.asarray(read_indices(value, "lengths"))
    if lengths.ndim != 1 or not lengths.size:
        raise ValueError(f"lengths must be a non-empty vector, got shape {lengths.shape}")
    if (bad := (lengths < 0) | (lengths > budget)).any():
        item = bad.argmax()
        raise ValueError(
            f"item {item} has length {np.asarray(value)[item]}, outside 0 to max_tokens = {budget}"
        )
    return np.maximum(lengths, 1)


def _choose_bounds(lengths: np.ndarray, num_buckets: int) -> np.ndarray:
    """The padded length of each bucket, in rising order, chosen to minimise the padded tokens."""
    ends, counts = np.unique(lengths, return_counts=True)
    items_up_to = counts.cumsum()
    if len(ends) > _MAX_CANDIDATE_BOUNDS:
        # Half of the candidates are quantiles of the lengths, and half are spaced geometrically.
        half = _MAX_CANDIDATE_BOUNDS // 2
        by_quantile = np.searchsorted(items_up_to, np.linspace(1, items_up_to[-1], half))
        by_length = np.searchsorted(ends, np.geomspace(ends[0], ends[-1], half))
        kept = np.union1d(by_quantile, by_length.clip(max=len(ends) - 1))
        ends, items_up_to = ends[kept], items_up_to[kept]
    if len(ends) <= num_buckets:
        return ends
    # tokens[i, j] is the padded size of one bucket for the lengths above ends[i] and up to ends[j].
    items_between = items_up_to - items_up_to[:, None]
    tokens = np.where(np.tri(len(ends), dtype=bool), np.inf, items_between * ends.astype(float))
    # best[j] is the fewest tokens that hold all the lengths up to ends[j], at first in one bucket.
    # Each round allows one more bucket, and records where the bucket before the last one ends.
    best, previous = items_up_to * ends.astype(float), []
    for _ in range(num_buckets - 1):
        totals = best[:, None] + tokens
        best = totals.min(axis=0)
        previous.append(totals.argmin(axis=0))
    chosen = [len(ends) - 1]
    for choices in reversed(previous):
        chosen.append(choices[chosen[-1]])
    return ends[chosen[::-1]]
