"""Sharding, batching, epochs and resume, for every sampler."""

import array
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableSequence
from typing import Any, Self, cast

import jax
import numpy as np
import torch
from torch.utils import data

from jaxsample._inputs import read_count
from jaxsample.streams import Stream, _settings
from jaxsample.streams._base import MAX_EPOCH, MAX_LENGTH, read_seed
from torch_compat import _trainers
from torch_compat._addressing import state as _state
from torch_compat._addressing.state import State
from torch_compat._bridge.dlpack import draw_key
from torch_compat._bridge.runtime import on_cpu
from torch_compat._reading.batching import Batching
from torch_compat._reading.passes import Cursor, Pass, Progress, Share, Source
from torch_compat._reading.reader import Chunking, Reader


class _Shardable:
    """Lets an object also be torch's `DistributedSampler`, so that trainers leave it alone."""

    def _mark_sharded(self) -> None:
        if not isinstance(self, data.DistributedSampler):
            self.__class__ = _sharded_class(cast(type, type(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        plain = vars(type(self)).get("_plain_class", type(self))
        return _revive, (plain, plain is not type(self)), self.__getstate__()

    def __bool__(self) -> bool:  # an endless sampler has no len to ask
        return True


@functools.cache
def _sharded_class(plain: type) -> type:
    attributes = {"_plain_class": plain, "__module__": plain.__module__}
    return type(plain.__name__, (plain, data.DistributedSampler), attributes)


def _revive(plain: type, is_sharded: bool) -> Any:
    return object.__new__(_sharded_class(plain) if is_sharded else plain)


class Sampler(_Shardable, data.Sampler):
    """The base of all samplers: a reader of one global order for each epoch.

    Each pass takes the next epoch, unless `set_epoch` or `seek` chose one. With neither `seed=`
    nor `generator=`, the seed comes from torch's global generator when the sampler is made.
    """

    _chunking = Chunking()

    def __init__(self, generator: torch.Generator | None, seed: Any) -> None:
        if seed is not None and generator is not None:
            raise TypeError("pass seed= or generator=, not both")
        self._has_own_seed = seed is not None or generator is not None
        if seed is None:
            high, low = draw_key(generator).tolist()
        else:
            high, low = map(int, read_seed(seed))
        self._seed = high << 32 | low
        self._share, self._is_sharded, self._is_endless = Share(), False, False
        self._cursor = Cursor()
        self._latest: Progress | None = None

    def shard(
        self, num_replicas: int | None = None, rank: int | None = None, *, pad: bool = True
    ) -> Self:
        """A new sampler for one rank's share: positions rank, rank + num_replicas, and so on.

        Args:
            num_replicas: The number of ranks; by default, that of the process group.
            rank: This rank; by default, that of the process group.
            pad: Repeat the epoch's first items so that all ranks get equally many. Without it,
                the ranks yield each position exactly once between them, as evaluation needs.
        """
        sampler = copy.copy(self)
        sampler._take_share(num_replicas, rank, pad, drop=False)
        return sampler

    def endless(self) -> Self:
        """A new sampler that runs from one epoch into the next, and has no `len`.

        A new iterator goes on after the last item that was handed out, which includes those that
        a loader's workers fetched ahead. `set_epoch` with another epoch starts an unrelated
        endless order, and with the same epoch changes nothing.
        """
        sampler = copy.copy(self)
        sampler._is_endless = True
        return sampler

    def batched(
        self,
        batch_size: int,
        drop_last: bool = False,
        *,
        tensors: bool = False,
        settings: Mapping[str, _settings.Setting] | None = None,
        settings_every: int = 1,
        item_seeds: bool = False,
    ) -> "BatchSampler":
        """This sampler in batches, which share its epoch and position.

        With `settings` or `item_seeds`, the dataset gets an `Item` in place of each index.

        Args:
            batch_size: Items in a batch, on each rank.
            drop_last: Skip a short last batch.
            tensors: Yield one int64 tensor a batch, for `DataLoader(batch_size=None, sampler=...)`.
            settings: Values to draw for each batch, by name. They are equal on all ranks.
            settings_every: Keep each draw of the settings for this many batches.
            item_seeds: Give each item a seed, fixed by its epoch and position.
        """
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
        """Choose the next pass's epoch. A position in it that `seek` chose is kept."""
        epoch = read_count(epoch, "epoch", 0, MAX_EPOCH)
        if epoch != self._cursor.epoch:
            self._cursor = Cursor(epoch)
        self._cursor.is_chosen = True

    def seek(self, epoch: int, consumed: int) -> None:
        """Start the next pass after `consumed` items of `epoch`, counted over all ranks."""
        limit = self._limit()
        if limit is not None:  # a caller that counts whole rounds has counted their padding too
            most = limit + self._share.replicas - 1
            consumed = min(read_count(consumed, "consumed", 0, most), limit)
        epoch = read_count(epoch, "epoch", 0, MAX_EPOCH)
        self._cursor = Cursor(epoch, read_count(consumed, "consumed", 0, MAX_LENGTH))

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._cursor.epoch

    @property
    def seed(self) -> int:
        """The 64-bit seed that gives this order."""
        return self._seed

    @property
    def num_replicas(self) -> int:
        return self._share.replicas

    @property
    def rank(self) -> int:
        return self._share.rank

    @property
    def num_samples(self) -> int:
        """This rank's items in a whole epoch."""
        return self._share.count(self._stream().length)

    def __iter__(self) -> Pass:
        return Pass.over(self, None)

    def __len__(self) -> int:
        """What the next pass yields, which after `seek` is the rest of the epoch."""
        if (limit := self._limit()) is None:
            raise TypeError("an endless sampler has no len()")
        # Lightning asks once, and would cut every later epoch to the same length.
        if self._cursor.consumed and _trainers.epoch_lightning_will_set() is None:
            limit = max(limit - self._cursor.consumed, 0)
        return self._share.count(limit)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": dataclasses.replace(self._upcoming()), "_latest": None}

    # What a subclass defines.

    def _define(self, build: Callable[[], Stream], **configuration: Any) -> None:
        """Set the order, and the plain values that a saved state must agree with."""
        with on_cpu():  # kept on the host, so that unpickling starts no backend
            self._order = jax.device_get(build())
        self._configuration = configuration

    def _stream(self) -> Stream:
        return self._order

    def _read(self, reader: Reader, first: int, count: int) -> np.ndarray:
        return reader.indices(first, count)

    def _block(self, batching: Batching | None) -> int:
        return min(self._chunking.size, 16 * self._stream().length)

    def _as_python(self, items: np.ndarray) -> MutableSequence[Any]:
        if items.ndim > 1:
            return items.tolist()
        # Quicker than a list, as each Python integer is made just before it is used.
        return array.array(items.dtype.char, items.tobytes())

    def _changing(self) -> State:
        """What else a state must hold, because it changes during a run."""
        return {}

    # Sharding.

    def _take_share(self, replicas: int | None, rank: int | None, pad: bool, drop: bool) -> None:
        if self._is_sharded:
            raise ValueError("this sampler is sharded already")
        self._require_seed()
        replicas, rank = _trainers.group_place(replicas, rank)
        replicas = read_count(replicas, "num_replicas", 1)
        self._share = Share(replicas, read_count(rank, "rank", 0, replicas - 1), pad, drop)
        self._is_sharded = True
        self._mark_sharded()

    def _require_seed(self) -> None:
        if not self._has_own_seed:
            raise ValueError(
                "ranks must agree on one order: give the sampler the same seed= on each of them"
            )

    # What a pass calls.

    def _limit(self) -> int | None:
        return None if self._is_endless else self._stream().length

    def _upcoming(self) -> Cursor:
        if self._is_endless and self._latest and self._latest.cursor is self._cursor:
            return Cursor(*self._latest.place())
        return self._cursor

    def _begin(self, progress: Progress, loaded: Cursor | None) -> tuple[Cursor, Cursor]:
        """Where a pass starts, and the cursor that its end moves on."""
        loaded = self._meet_trainer(loaded)
        start, cursor = loaded or self._upcoming(), self._cursor
        if self._is_endless:
            self._latest = progress
        elif loaded and cursor.is_chosen and cursor.epoch > loaded.epoch:
            return start, loaded  # the caller has moved on from the saved epoch already
        if loaded:
            cursor = self._cursor = Cursor(loaded.epoch)
        # Only a sampler that nobody steers or has to keep in step moves on at a pass's start.
        if not (self._has_peers() or cursor.is_chosen or cursor.consumed or self._is_endless):
            self._end(cursor)
        return start, cursor

    def _meet_trainer(self, loaded: Cursor | None) -> Cursor | None:
        """Refuse what would lose data, and take the epoch that a trainer has not passed on."""
        if _trainers.in_process_group():
            self._require_seed()
        if self._share.replicas > 1:
            _trainers.refuse_second_sharding()
        epoch = _trainers.epoch_lightning_will_set()
        if epoch is None and not (self._cursor.is_chosen or self._cursor.consumed):
            epoch = _trainers.epoch_accelerate_meant_to_set()
        if epoch is None:
            return loaded
        self.set_epoch(epoch)
        return loaded if loaded and loaded.epoch >= epoch else None

    def _has_peers(self) -> bool:
        return self._is_sharded or _trainers.in_process_group()

    def _end(self, cursor: Cursor) -> None:
        # A look at one batch on one rank can prefetch the whole of a short epoch.
        may_be_a_look = cursor.is_chosen and self._has_peers() and _trainers.on_first_batch()
        if cursor is self._cursor and not may_be_a_look:
            self._cursor = Cursor((cursor.epoch + 1) % (MAX_EPOCH + 1))

    def _source(self, epoch: int, batching: Batching | None) -> Source:
        stream = self._stream()._with(_seed=read_seed(self._seed))
        reader = Reader(stream, epoch, self._share.replicas, self._is_endless, self._chunking)
        return _Source(self, reader, self._block(batching))

    def _identity(self) -> State:
        length = self._stream().length
        return {**self._configuration, "length": length, "endless": self._is_endless}

    def _save(self, identity: State, epoch: int, consumed: int) -> State:
        place = {"seed": self._seed, "epoch": epoch, "consumed": consumed}
        return _state.seal(identity | place | self._changing())

    def _restore(self, state: State) -> Cursor:
        # A seed that nobody chose is part of the state, and not of the configuration.
        chosen = {"seed": self._seed} if self._has_own_seed else {}
        _state.verify(state, self._save(self._identity(), 0, 0), self._identity() | chosen)
        self._seed = state["seed"]
        return Cursor(state["epoch"], state["consumed"])


@dataclasses.dataclass(frozen=True)
class _Source:
    sampler: Sampler
    reader: Reader
    block: int

    def read(self, consumed: int, count: int, batching: Batching | None) -> MutableSequence[Any]:
        sampler, first = self.sampler, consumed + self.sampler.rank
        items = sampler._read(self.reader, first, count)
        if batching is None:
            return sampler._as_python(items)
        if batching.tensors and _trainers.accelerate_is_dealing():
            batching = batching.as_lists()
        step = consumed // (batching.size * sampler.num_replicas)
        return batching.make(items, sampler._as_python, self.reader, first, step)


class BatchSampler(_Shardable, data.BatchSampler):
    """A sampler in batches, as `Sampler.batched` makes it. `len` counts batches."""

    sampler: Sampler

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        drop_last: bool = False,
        *,
        tensors: bool = False,
        settings: Mapping[str, _settings.Setting] | None = None,
        settings_every: int = 1,
        item_seeds: bool = False,
    ) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(
                f"expected a torch_compat sampler, got {type(sampler).__name__}. If Lightning is "
                "replacing it, shard it yourself and pass Trainer(use_distributed_sampler=False); "
                "for predict, give the loader sampler= and batch_size= instead."
            )
        super().__init__(sampler, read_count(batch_size, "batch_size", 1), bool(drop_last))
        _settings.read_settings(settings or {})
        every = read_count(settings_every, "settings_every", 1)
        self._options = tensors, dict(settings or {}), every, item_seeds
        if sampler._is_sharded:
            self._mark_sharded()

    def shard(
        self, num_replicas: int | None = None, rank: int | None = None, *, pad: bool = True
    ) -> "BatchSampler":
        """The same as sharding the sampler first, and then batching it."""
        batches = copy.copy(self)
        batches.sampler = self.sampler.shard(num_replicas, rank, pad=pad)
        batches._mark_sharded()
        return batches

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def seek(self, epoch: int, consumed: int) -> None:
        """As `Sampler.seek`: `consumed` counts items, not batches."""
        limit, step = self.sampler._limit(), self.batch_size * self.num_replicas
        is_after_short_batch = limit is not None and limit < consumed < limit + step
        self.sampler.seek(epoch, cast(int, limit) if is_after_short_batch else consumed)

    def endless(self) -> "BatchSampler":
        """The same as making the sampler endless first, and then batching it."""
        batches = copy.copy(self)
        batches.sampler = self.sampler.endless()
        return batches

    @property
    def num_replicas(self) -> int:
        return self.sampler.num_replicas

    @property
    def rank(self) -> int:
        return self.sampler.rank

    def __iter__(self) -> Pass:
        return Pass.over(self.sampler, self._batching())

    def __len__(self) -> int:
        return self._batching().count(len(self.sampler))

    def _batching(self) -> Batching:
        return Batching(self.batch_size, self.drop_last, *self._options)
