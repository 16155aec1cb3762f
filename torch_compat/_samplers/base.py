"""`Sampler`, the base class with the public methods that all samplers share.

A *pass* is one iteration over a sampler. `PassLifecycle` has the private methods that start one.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from torch.distributed import ProcessGroup
from torch.utils import data

from jaxsample._interop import MAX_EPOCH, MAX_EPOCH_LENGTH, Setting, read_count
from torch_compat._iteration.gather import Values, gather_in_order, require_one_each
from torch_compat._iteration.iterator import SamplerIterator
from torch_compat._sampler_state.epochs import Position
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._samplers.pass_lifecycle import PassLifecycle

if TYPE_CHECKING:
    from torch_compat._samplers.batch_sampler import BatchSampler
    from torch_compat._samplers.sharded_and_endless import SamplerView

T = TypeVar("T", covariant=True)


class Sampler(PassLifecycle, data.Sampler[T]):
    """The base of all samplers.

    Without `seed=`, each pass draws its order from a torch generator, as torch's samplers do.
    With it, the order is a function of the seed and the epoch.

    For a sampler of your own, define `__iter__` and `__len__`, as in torch. To `shard` it, pass
    `seed=`, and let `__iter__` take its randomness from `self.seed` and `self.epoch`. Only
    `set_epoch` and a shard move that epoch.

    Attributes:
        seed: The 64-bit seed, or None if each pass draws its own.
        num_replicas: The number of ranks that share the order.
        rank: Which of them this sampler serves.
    """

    num_replicas, rank = 1, 0
    _pads_by_default = True

    def __init__(self, *, seed: SeedLike | None = None) -> None:
        if seed is not None:
            self._store_seed_or_generator(generator=None, seed=seed)

    def shard(
        self, num_replicas: int | None = None, rank: int | None = None, *, pad: bool | None = None
    ) -> "SamplerView[T]":
        """Return a sampler for one rank's share: positions rank, rank + num_replicas, and so on.

        It shares this sampler's weights or indices, but counts its own epochs: from 0, or from
        where `set_epoch` or `seek` has put this one.

        Args:
            num_replicas: The number of ranks; by default, that of the process group.
            rank: This rank; by default, that of the process group.
            pad: Repeat the epoch's first items so that all ranks get equally many, which is the
                default except for a `SequentialSampler`. Without it, the ranks yield each
                position exactly once between them.
        """
        from torch_compat._samplers.sharded_and_endless import view_of

        if self._is_sharded:
            raise ValueError("this sampler is sharded already")
        seed = self._seed_for_shards()
        pad = self._pads_by_default if pad is None else pad
        shard = ShardSpec.read(num_replicas, rank, pad, drop=False)
        return view_of(self, seed, shard, self._is_endless)

    def endless(self) -> "SamplerView[T]":
        """Return a sampler that runs from one epoch into the next, and has no `len`.

        With a seed, a new iterator continues after the last item that was yielded, which includes
        those that a loader's workers fetched ahead. `set_epoch` with another epoch starts an
        unrelated endless order, and with the same epoch changes nothing.
        """
        from torch_compat._samplers.sharded_and_endless import view_of

        seed = self.seed if self._is_seeded else None
        return view_of(
            self, seed, self._shard_spec() if self._is_sharded else None, is_endless=True
        )

    def batched(
        self,
        batch_size: int,
        drop_last: bool = False,
        *,
        tensors: bool = False,
        settings: Mapping[str, Setting] | None = None,
        settings_every: int = 1,
        item_seeds: bool = False,
    ) -> "BatchSampler":
        """Return a batch sampler over this one, which shares its epoch and position.

        With `settings` or `item_seeds`, the dataset gets an `Item` in place of each index.

        Args:
            batch_size: Items in a batch, on each rank.
            drop_last: Skip a short last batch.
            tensors: Yield one int64 tensor a batch, for `DataLoader(batch_size=None, sampler=...)`.
            settings: Values to draw for each batch, by name. They are equal on all ranks.
            settings_every: Keep each draw of the settings for this many batches.
            item_seeds: Give each item a seed, fixed by its epoch and position.
        """
        from torch_compat._samplers.batch_sampler import BatchSampler

        return BatchSampler(
            self,
            batch_size,
            drop_last,
            tensors=tensors,
            settings=settings,
            settings_every=settings_every,
            item_seeds=item_seeds,
        )

    def set_epoch(self, epoch: int) -> None:
        """Stay in `epoch` until it is set again. A position in it that `seek` chose is kept.

        Without a seed this changes no order.
        """
        self._epoch_state.set_epoch(read_count(epoch, "epoch", 0, MAX_EPOCH))

    def seek(self, epoch: int, consumed: int) -> None:
        """Start the next pass after `consumed` items of `epoch`, counted over all ranks."""
        epoch, length = read_count(epoch, "epoch", 0, MAX_EPOCH), MAX_EPOCH_LENGTH
        if consumed and self._has_custom_iter():
            raise TypeError(
                "seek cannot skip items in a subclass's own __iter__: seek in sampler.shard(...), "
                "or resume with StatefulDataLoader"
            )
        if consumed and not self._is_endless:
            length = self._epoch_length()
        # A caller that multiplies its steps by the number of ranks has counted the padding too.
        consumed = read_count(consumed, "consumed", 0, length + self._shard_spec().replicas - 1)
        if not self._is_seeded:
            raise ValueError("each pass has a new order, so there is none to seek in: pass seed=")
        self._epoch_state.seek(Position(epoch, consumed=min(consumed, length)))

    def gather(self, values: Values, group: ProcessGroup | None = None) -> Values:
        """Return every rank's `values` for the latest pass, in the global order, without padding.

        Every rank must call it, and gets the whole result.

        Args:
            values: A tensor, NumPy array or list, with one entry for each index that this rank got.
            group: The processes that call it; by default, all. Several may serve the same rank.
        """
        if self._has_custom_iter():
            if self._is_sharded:
                raise TypeError("gather cannot know how a subclass's own __iter__ splits the items")
            require_one_each(len(self), values, rank=0, replicas=1)
            return values
        latest = self._latest_pass or self._preview_pass(batching=None)
        return gather_in_order(latest, values, group)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. Assigning to it has the effect of `set_epoch`."""
        return vars(self).get("epoch", self._epoch_state.upcoming.epoch)

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        if self._is_seeded and "epoch" not in vars(self):
            Sampler.set_epoch(self, epoch)
        else:  # This is a subclass's own counter, which trainers and passes must leave alone.
            vars(self)["epoch"] = epoch

    def __iter__(self) -> Iterator[T]:
        return SamplerIterator.for_sampler(self, batching=None)

    def __len__(self) -> int:
        """Return the length of the next pass, which after `seek` is the rest of the epoch."""
        if self._is_endless:
            raise TypeError("an endless sampler has no len()")
        return self._shard_spec().count(self._epoch_length() - self._items_skipped())

    def __bool__(self) -> bool:
        return operator.length_hint(self, 1) > 0  # `len` would raise for an endless sampler.

    def _has_custom_iter(self) -> bool:
        """Return whether this is an instance of a subclass with its own `__iter__`."""
        return type(self).__iter__ is not Sampler.__iter__


class BuiltInSampler(Sampler[T]):
    """The base of the replacements for torch's samplers, which adds `num_samples`.

    `Sampler` lacks that property, because a user's subclass may mean something else by the name.
    """

    @property
    def num_samples(self) -> int:
        """The number of items that this rank gets in a whole epoch, unless one was assigned."""
        assigned = vars(self).get("num_samples")
        return self._shard_spec().count(self._epoch_length()) if assigned is None else assigned

    @num_samples.setter
    def num_samples(self, count: int) -> None:
        vars(self)["num_samples"] = count


def read_length(num_samples: int) -> int:
    """Return a user's `num_samples`, after checking that it is a valid length for an epoch."""
    return read_count(num_samples, "num_samples", 1, MAX_EPOCH_LENGTH)


def read_flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)
