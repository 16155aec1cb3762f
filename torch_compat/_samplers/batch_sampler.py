"""`BatchSampler`, which groups another sampler's items into batches.

Trainers decide how to treat a batch sampler from its class. So `BatchSampler(...)` may return one
of the private subclasses below, depending on the sampler that it wraps.
"""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch.distributed import ProcessGroup
from torch.utils import data

from jaxsample._interop import Setting, read_count, read_settings
from torch_compat._iteration.batching import Batching
from torch_compat._iteration.gather import Values
from torch_compat._iteration.iterator import SamplerIterator
from torch_compat._samplers.base import Sampler
from torch_compat._samplers.distributed import DistributedSampler
from torch_compat._samplers.sharded_and_endless import SamplerView

# Lightning replaces a batch sampler's sampler with its own. For these, nothing is lost by that.
# Our `SequentialSampler` and unseeded `RandomSampler` derive from torch's, so they match too.
_REPLACEABLE = data.RandomSampler, data.SequentialSampler, DistributedSampler


class BatchSampler(data.BatchSampler):
    """A sampler, or any iterable, in batches. See `Sampler.batched`. `len` counts batches."""

    sampler: Any

    def __new__(cls, sampler: Any = None, *arguments: Any, **options: Any) -> Self:
        kind: Any = cls
        if cls is BatchSampler and isinstance(sampler, Sampler):
            kind = _BATCH_SAMPLER_CLASSES[sampler._is_sharded, isinstance(sampler, _REPLACEABLE)]
        return super().__new__(kind)

    def __init__(
        self,
        sampler: Iterable[Any],
        batch_size: int,
        drop_last: bool = False,
        *,
        tensors: bool = False,
        settings: Mapping[str, Setting] | None = None,
        settings_every: int = 1,
        item_seeds: bool = False,
    ) -> None:
        super().__init__(sampler, read_count(batch_size, "batch_size", 1), bool(drop_last))
        read_settings(settings or {})
        every = read_count(settings_every, "settings_every", 1)
        # These are the fields of `Batching` that follow the batch size and `drop_last`.
        self._batching_options = tensors, dict(settings or {}), every, item_seeds

    def shard(
        self, num_replicas: int | None = None, rank: int | None = None, *, pad: bool | None = None
    ) -> "BatchSampler":
        """The same as sharding the sampler first, and then batching it."""
        return self._copy_with_sampler(
            self._require_compat_sampler("shard").shard(num_replicas, rank, pad=pad)
        )

    def endless(self) -> "BatchSampler":
        """The same as making the sampler endless first, and then batching it."""
        return self._copy_with_sampler(self._require_compat_sampler("endless").endless())

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def seek(self, epoch: int, consumed: int) -> None:
        """As `Sampler.seek`: `consumed` counts the items of all ranks, not batches."""
        sampler = self._require_compat_sampler("seek")
        # The caller may have counted a short last batch as a whole one, and so overshot the end.
        if not (sampler._is_endless or sampler._has_custom_iter()):
            length = sampler._epoch_length()
            if length < consumed < length + self.batch_size * sampler._shard_spec().replicas:
                consumed = length
        sampler.seek(epoch, consumed)

    def gather(self, values: Values, group: ProcessGroup | None = None) -> Values:
        """As `Sampler.gather`: one value for each item, not for each batch."""
        return self._require_compat_sampler("gather").gather(values, group)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED_ATTRIBUTES:
            return getattr(self.sampler, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __iter__(self) -> Iterator[Any]:
        batching = Batching(self.batch_size, self.drop_last, *self._batching_options)
        sampler = self.sampler if isinstance(self.sampler, Sampler) else _Foreign(self.sampler)
        if not sampler._has_custom_iter():
            return SamplerIterator.for_sampler(sampler, batching)
        if not (batching.tensors or batching.settings or batching.item_seeds):
            return super().__iter__()
        # Tensors, settings and seeds need an `Order`, which a view makes by listing the items of
        # the custom `__iter__`. The view shares the sampler's epochs, as a batch sampler should.
        seed = sampler.seed if sampler._is_seeded else None
        listed = SamplerView(sampler, seed, shard=None, is_endless=False)
        listed._epoch_state = sampler._epoch_state
        return SamplerIterator.for_sampler(listed, batching)

    def __bool__(self) -> bool:
        return operator.length_hint(self, 1) > 0  # `len` would raise for an endless sampler.

    def _require_compat_sampler(self, method: str) -> Sampler[Any]:
        """Return the wrapped sampler, or raise that `method` needs one from torch_compat."""
        if not isinstance(self.sampler, Sampler):
            raise TypeError(
                f"{method} needs a torch_compat sampler, got {type(self.sampler).__name__}"
            )
        return self.sampler

    def _copy_with_sampler(self, sampler: Sampler[Any]) -> "BatchSampler":
        """Return a copy of this batch sampler that wraps `sampler`."""
        # A built-in class is chosen again to suit the new sampler, but a user's subclass is kept.
        is_built_in = type(self) in _BATCH_SAMPLER_CLASSES.values()
        batches = BatchSampler.__new__(BatchSampler, sampler) if is_built_in else copy.copy(self)
        # Lightning rebuilds a batch sampler from the constructor arguments that it has recorded in
        # `__pl_` attributes. Those name the old sampler, so they are not copied.
        vars(batches).update({k: v for k, v in vars(self).items() if not k.startswith("__pl_")})
        batches.sampler = sampler
        return batches


class _Foreign(Sampler[Any]):
    """Wraps any other iterable as a `Sampler`. Saved states contain this class's name."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


class _Irreplaceable(BatchSampler):
    """A batch sampler whose sampler Lightning must not replace, as its order would be lost.

    Lightning replaces the sampler by calling the batch sampler's class again. `__new__` chooses
    this class only for one of our samplers, so `__init__` can tell that call by any other sampler.
    """

    def __init__(self, sampler: Iterable[Any], *arguments: Any, **options: Any) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(
                "Lightning is replacing the sampler inside this batch sampler, which would lose "
                "its order. Shard it yourself and pass use_distributed_sampler=False; for predict, "
                "give the loader sampler= and batch_size= instead."
            )
        super().__init__(sampler, *arguments, **options)


class _Sharded(BatchSampler, data.DistributedSampler):
    """Batches of a shard. It is a torch `DistributedSampler`, so trainers do not shard it again."""


class _ShardedIrreplaceable(_Irreplaceable, _Sharded):
    """Batches of a shard whose sampler Lightning must not replace."""


# The class to use, by whether the wrapped sampler is sharded and whether it is replaceable.
_BATCH_SAMPLER_CLASSES = {
    (False, True): BatchSampler,
    (False, False): _Irreplaceable,
    (True, True): _Sharded,
    (True, False): _ShardedIrreplaceable,
}
# The attributes that a batch sampler reads from the sampler that it wraps.
_FORWARDED_ATTRIBUTES = (
    "dataset epoch num_replicas num_samples rank seed shuffle total_size".split()  # noqa: SIM905
)
