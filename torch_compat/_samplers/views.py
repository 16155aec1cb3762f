"""Sharded and endless forms of a sampler. They share its data, and have epochs of their own."""

import itertools
from collections.abc import Collection
from typing import Any

from torch.utils import data

from jaxsample.streams import Sequential
from torch_compat._addressing.epochs import Epochs, Position
from torch_compat._addressing.shards import ShardSpec
from torch_compat._addressing.state import Checkpoint
from torch_compat._reading.orders import ListedOrder, Order, read_keys
from torch_compat._samplers.base import Sampler, T


def view_of(
    sampler: Sampler[T], seed: int | None, shard: ShardSpec | None, is_endless: bool
) -> "SamplerView[T]":
    return (ShardedSampler if shard else SamplerView)(sampler, seed, shard, is_endless)


class SamplerView(Sampler[T]):
    """Public attributes that it lacks, such as `weights`, are read from and set on its source."""

    def __init__(
        self, sampler: Sampler[T], seed: int | None, shard: ShardSpec | None, is_endless: bool
    ) -> None:
        source = sampler._source if isinstance(sampler, SamplerView) else sampler
        if is_endless and source._overrides_iter():
            raise TypeError("a subclass with its own __iter__ cannot be made endless: loop over it")
        self._source: Sampler[T] = source
        self._spec, self._is_sharded = shard or ShardSpec(), shard is not None
        source._check_shard(self._spec)
        self.num_replicas, self.rank = self._spec.replicas, self._spec.rank
        self.seed, self._is_seeded, self._is_endless = seed, seed is not None, is_endless
        self._seed_was_drawn = self._is_seeded and not source._is_seeded
        self._is_random, self._is_live = source._is_random, source._is_live
        self._pads_by_default = source._pads_by_default
        is_listed = source._overrides_iter()
        self._changing_fields = ("listed", "length") if is_listed else source._changing_fields
        self._epochs = sampler.__getstate__()["_epochs"]
        if self._is_sharded and not sampler._is_sharded:
            self._epochs = self._epochs.for_shard()
        self._epochs.is_endless = is_endless

    @property
    def num_samples(self) -> int:
        """This rank's items in a whole epoch."""
        return self._spec.count(self._length())

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if type(self._source).set_epoch is not Sampler.set_epoch:  # as for a curriculum
            self._source.set_epoch(self.epoch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._source, name)
        return self if value is self._source else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._source, name, value)

    def _shard(self) -> ShardSpec:
        return self._spec

    def _length(self) -> int:
        source = self._source
        return len(source) if source._overrides_iter() else source._length()

    def _order(self) -> Order:
        return self._source._order()

    def _order_at(self, seed: int, position: Position) -> Order:
        return (
            self._list_source(seed, position) if self._source._overrides_iter() else self._order()
        )

    def _fields_that_may_differ(self, checkpoint: Checkpoint) -> Collection[str]:
        return () if self._is_seeded else self._source._fields_that_may_differ(checkpoint)

    def _list_source(self, seed: int, position: Position) -> Order:
        """Run a subclass's own `__iter__` through a whole pass, with this view's seed and epoch."""
        source, most = self._source, len(self._source)
        own = {name: getattr(source, name) for name in ("seed", "_is_seeded", "_epochs")}
        epochs = Epochs(source._is_sharded, upcoming=position._replace(consumed=0), is_set=True)
        lent = {"_is_seeded": True, "_epochs": epochs, "_same_starts": (None, 0)}
        vars(source).update(lent, seed=seed)
        try:
            items = list(itertools.islice(source, most + 1))
        finally:
            vars(source).update(own)
        if len(items) > most:
            raise ValueError(f"{type(source).__name__} yields more items than its len() of {most}")
        keys = read_keys(items)
        stream = Sequential(len(keys)) if items else None
        return ListedOrder(keys, stream, sampler=type(source).__name__, listed=keys)


class ShardedSampler(SamplerView[T], data.DistributedSampler):  # type: ignore[override]
    """Being torch's `DistributedSampler` tells trainers not to split it again."""

    drop_last = False

    @property
    def dataset(self) -> Any:  # type: ignore[override]
        return getattr(self._source, "data_source", getattr(self._source, "dataset", self._source))

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        return self._is_random

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self._spec.total(self._length())
