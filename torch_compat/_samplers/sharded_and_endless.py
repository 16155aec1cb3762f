"""The samplers that `shard` and `endless` return.

Each is a *view* of a *source* sampler: it shares the source's data, but counts its own epochs.
"""

import itertools
from collections.abc import Collection
from typing import Any

from torch.utils import data

from jaxsample.streams import Sequential
from torch_compat._iteration.orders import ListedOrder, Order, read_keys
from torch_compat._sampler_state.epochs import Epochs, Position
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._sampler_state.state import Checkpoint
from torch_compat._samplers.base import Sampler, T


def view_of(
    sampler: Sampler[T], seed: int | None, shard: ShardSpec | None, is_endless: bool
) -> "SamplerView[T]":
    """Return a view of `sampler`, which is a `ShardedSampler` if `shard` is given."""
    return (ShardedSampler if shard else SamplerView)(sampler, seed, shard, is_endless)


class SamplerView(Sampler[T]):
    """A sampler that reads another's data with its own seed, shard and epochs.

    Public attributes that it lacks, such as `weights`, are read from and set on its source. A view
    of a view has the original sampler as its source.
    """

    def __init__(
        self, sampler: Sampler[T], seed: int | None, shard: ShardSpec | None, is_endless: bool
    ) -> None:
        source = sampler._source if isinstance(sampler, SamplerView) else sampler
        if is_endless and source._has_custom_iter():
            raise TypeError("a subclass with its own __iter__ cannot be made endless: loop over it")
        self._source: Any = source
        self._spec, self._is_sharded = shard or ShardSpec(), shard is not None
        source._check_shard(self._spec)
        self.num_replicas, self.rank = self._spec.replicas, self._spec.rank
        self.seed, self._is_seeded, self._is_endless = seed, seed is not None, is_endless
        self._seed_was_drawn = self._is_seeded and not source._is_seeded
        self._is_random, self._saves_priorities = source._is_random, source._saves_priorities
        self._pads_by_default = source._pads_by_default
        is_listed = source._has_custom_iter()  # See `_order_from_custom_iter`.
        self._fields_that_vary_by_pass = (
            ("listed", "length") if is_listed else source._fields_that_vary_by_pass
        )
        self._epoch_state = sampler._copy_epochs()
        if self._is_sharded and not sampler._is_sharded:
            self._epoch_state = self._epoch_state.for_shard()
        self._epoch_state.is_endless = is_endless

    @property
    def num_samples(self) -> int:
        """The number of items that this rank gets in a whole epoch."""
        return self._spec.count(self._epoch_length())

    @num_samples.setter
    def num_samples(self, count: int) -> None:
        if self._is_sharded:
            raise AttributeError("assign num_samples, for all ranks, on the unsharded sampler")
        self._source.num_samples = count

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._forward_epoch(self.epoch)

    def seek(self, epoch: int, consumed: int) -> None:
        self._forward_epoch(epoch)  # This comes first, as the length may depend on it.
        super().seek(epoch, consumed)

    def _forward_epoch(self, epoch: int) -> None:
        """Call a user's override of `set_epoch`, which may change the data, as for a curriculum."""
        if not type(self._source).set_epoch.__module__.startswith("torch_compat."):
            self._source.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._source, name)
        # `_WholeBatchSampler.sampler` is the sampler itself, and trainers call `set_epoch` on it.
        return self if value is self._source else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._source, name, value)

    def _shard_spec(self) -> ShardSpec:
        return self._spec

    def _epoch_length(self) -> int:
        source = self._source
        return len(source) if source._has_custom_iter() else source._epoch_length()

    def _current_order(self) -> Order:
        return self._source._current_order()

    def _order_at(self, seed: int, position: Position) -> Order:
        return (
            self._order_from_custom_iter(seed, position)
            if self._source._has_custom_iter()
            else self._current_order()
        )

    def _fields_that_may_differ(self, checkpoint: Checkpoint) -> Collection[str]:
        return () if self._is_seeded else self._source._fields_that_may_differ(checkpoint)

    def _order_from_custom_iter(self, seed: int, position: Position) -> Order:
        """Return an order that lists one whole pass of the source's own `__iter__`.

        While it runs, the source has this view's seed and epoch in place of its own, so that all
        ranks list the same items.
        """
        source, length = self._source, len(self._source)
        epochs = Epochs(source._is_sharded, upcoming=position._replace(consumed=0), is_set=True)
        overrides = {
            "seed": seed,
            "_is_seeded": True,
            "_epoch_state": epochs,
            "_has_warned_of_repeats": True,
        }
        if "epoch" in vars(source) and type(source).set_epoch is Sampler.set_epoch:
            # The source has its own `epoch` attribute, and no `set_epoch` that would update it.
            overrides["epoch"] = position.epoch
        originals = {name: getattr(source, name) for name in overrides}
        vars(source).update(overrides)
        try:
            items = list(itertools.islice(source, length + 1))
        finally:
            vars(source).update(originals)
        if len(items) > length:
            raise ValueError(
                f"{type(source).__name__} yields more items than its len() of {length}"
            )
        keys = read_keys(items)
        stream = Sequential(len(keys)) if items else None
        return ListedOrder(keys, stream, sampler=type(source).__name__, listed=keys)


class ShardedSampler(SamplerView[T], data.DistributedSampler):
    """One rank's view. It is a torch `DistributedSampler`, so trainers do not shard it again."""

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        return self._spec.drop

    @property
    def dataset(self) -> Any:  # type: ignore[override]
        return getattr(self._source, "data_source", getattr(self._source, "dataset", self._source))

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        return self._is_random

    @property
    def total_size(self) -> int:  # type: ignore[override]
        return self._spec.total(self._epoch_length())
