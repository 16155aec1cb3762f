"""torch's `DistributedSampler`, with the attributes that its subclasses read and assign."""

import operator
from typing import Any

from torch.utils import data

from jaxsample import streams
from jaxsample._interop import MAX_EPOCH, MAX_STREAM_ITEMS, read_count, seed_as_integer
from torch_compat._iteration.orders import PLACEHOLDER_SEED, Order
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._samplers.base import BuiltInSampler, T


class DistributedSampler(BuiltInSampler[T], data.DistributedSampler):
    """One rank's share of a shuffled or sequential order.

    All ranks get equally many items: `drop_last` drops the tail, and otherwise the first items are
    repeated. With `pad=False`, the ranks instead yield each item exactly once between them.

    Its epochs are those of `RandomSampler(dataset, seed=seed).shard(num_replicas, rank)`. Like
    torch's, it starts out set to epoch 0, so that ranks agree whatever passes each makes.
    """

    dataset: Any
    _is_seeded = _is_sharded = _pads_ranks = True
    _fields_that_vary_by_pass = "size", "length"

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: SeedLike = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        shard = ShardSpec.read(num_replicas, rank, pad, drop_last)
        self.num_replicas, self.rank, self._pads_ranks, self.drop_last = shard
        self.dataset, self.shuffle = dataset, shuffle
        self.seed = seed if type(seed) is int else seed_as_integer(seed)
        self._epoch_state.is_set = True
        read_count(len(dataset), "size", 0, MAX_STREAM_ITEMS)

    def set_epoch(self, epoch: int) -> None:
        # torch's sampler takes any integer, so one that is out of range wraps round.
        super().set_epoch(operator.index(epoch) % (MAX_EPOCH + 1))

    @property
    def epoch(self) -> int:
        return self._epoch_state.upcoming.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        DistributedSampler.set_epoch(self, epoch)

    @property
    def total_size(self) -> int:
        """The number of items that all ranks together yield in an epoch.

        If you assign it, the order is cut short or repeated to that length.
        """
        assigned = vars(self).get("total_size")
        return self._shard_spec().total(self._epoch_length()) if assigned is None else assigned

    @total_size.setter
    def total_size(self, count: int) -> None:
        vars(self)["total_size"] = count

    @property
    def _is_random(self) -> bool:  # type: ignore[override]
        return bool(self.shuffle)

    def __len__(self) -> int:
        # As in torch, the length is `num_samples`, which a subclass may have assigned.
        return super().__len__() if self._items_skipped() else self.num_samples

    def _shard_spec(self) -> ShardSpec:
        if "total_size" in vars(self):  # An assigned size is neither padded nor cut further.
            return ShardSpec(self.num_replicas, self.rank)
        return ShardSpec(self.num_replicas, self.rank, self._pads_ranks, bool(self.drop_last))

    def _epoch_length(self) -> int:
        return self.total_size if "total_size" in vars(self) else len(self.dataset)

    def _current_order(self) -> Order:
        size, length, shuffle = len(self.dataset), self._epoch_length(), self._is_random
        stream = None
        if size:
            stream = (
                streams.Shuffled(PLACEHOLDER_SEED, size) if shuffle else streams.Sequential(size)
            )
        order = Order(stream, sampler="DistributedSampler", size=size, shuffle=shuffle)
        order.length = length  # Past the end of the stream, the reader wraps round.
        return order
