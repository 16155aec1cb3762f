"""Samplers in batches."""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch.distributed import ProcessGroup
from torch.utils import data

from jaxsample._interop import Setting, read_count, read_settings
from torch_compat._reading.batching import Batching
from torch_compat._reading.iterator import SamplerIterator
from torch_compat._samplers.base import Sampler
from torch_compat._samplers.distributed import DistributedSampler
from torch_compat._samplers.views import SamplerView

# Lightning replaces a batch sampler's sampler with its own. For these, nothing is lost by that.
_REPLACEABLE = data.RandomSampler, data.SequentialSampler, DistributedSampler


class BatchSampler(data.BatchSampler):
    """A sampler, or any iterable, in batches. See `Sampler.batched`. `len` counts batches."""

    sampler: Any

    def __new__(cls, sampler: Any = None, *arguments: Any, **options: Any) -> Self:
        kind: Any = cls
        if cls is BatchSampler and isinstance(sampler, Sampler):
            kind = _KINDS[sampler._is_sharded, isinstance(sampler, _REPLACEABLE)]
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
        self._options = tensors, dict(settings or {}), every, item_seeds

    def shard(
        self, num_replicas: int | None = None, rank: int | None = None, *, pad: bool | None = None
    ) -> "BatchSampler":
        """The same as sharding the sampler first, and then batching it."""
        return self._over(self._our_sampler("shard").shard(num_replicas, rank, pad=pad))

    def endless(self) -> "BatchSampler":
        """The same as making the sampler endless first, and then batching it."""
        return self._over(self._our_sampler("endless").endless())

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def seek(self, epoch: int, consumed: int) -> None:
        """As `Sampler.seek`: `consumed` counts items, not batches."""
        sampler = self._our_sampler("seek")
        # A caller may have counted a short last batch as a whole one.
        if not (sampler._is_endless or sampler._overrides_iter()):
            length = sampler._epoch_length()
            if length < consumed < length + self.batch_size * sampler._shard_spec().replicas:
                consumed = length
        sampler.seek(epoch, consumed)

    def gather(self, values: Any, group: ProcessGroup | None = None) -> Any:
        """As `Sampler.gather`: one value for each item, not for each batch."""
        return self._our_sampler("gather").gather(values, group)

    def __getattr__(self, name: str) -> Any:
        if name in _SAMPLERS_ATTRIBUTES:
            return getattr(self.sampler, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __iter__(self) -> Iterator[Any]:
        batching = Batching(self.batch_size, self.drop_last, *self._options)
        sampler = self.sampler if isinstance(self.sampler, Sampler) else _Foreign(self.sampler)
        if not sampler._overrides_iter():
            return SamplerIterator.over(sampler, batching)
        if not (batching.tensors or batching.settings or batching.item_seeds):
            return super().__iter__()
        listed = SamplerView(sampler, sampler.seed if sampler._is_seeded else None, None, False)
        listed._epoch_state = sampler._epoch_state
        return SamplerIterator.over(listed, batching)

    def __bool__(self) -> bool:
        return operator.length_hint(self, 1) > 0  # an endless sampler has no len

    def _our_sampler(self, method: str) -> Sampler[Any]:
        if not isinstance(self.sampler, Sampler):
            raise TypeError(
                f"{method} needs a torch_compat sampler, got {type(self.sampler).__name__}"
            )
        return self.sampler

    def _over(self, sampler: Sampler[Any]) -> "BatchSampler":
        is_ours = type(self) in _KINDS.values()
        batches = BatchSampler.__new__(BatchSampler, sampler) if is_ours else copy.copy(self)
        # Without the arguments that Lightning noted for making this one again.
        vars(batches).update({k: v for k, v in vars(self).items() if not k.startswith("__pl_")})
        batches.sampler = sampler
        return batches


class _Foreign(Sampler[Any]):
    def __init__(self, items: Any) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)


class _Irreplaceable(BatchSampler):
    """Lightning makes a batch sampler again through its class, so this one can refuse."""

    def __init__(self, sampler: Iterable[Any], *arguments: Any, **options: Any) -> None:
        if not isinstance(sampler, Sampler):
            raise TypeError(
                "Lightning is replacing the sampler inside this batch sampler, which would lose "
                "its order. Shard it yourself and pass use_distributed_sampler=False; for predict, "
                "give the loader sampler= and batch_size= instead."
            )
        super().__init__(sampler, *arguments, **options)


class _Sharded(BatchSampler, data.DistributedSampler):
    """Being torch's `DistributedSampler` tells trainers not to split it again."""


class _ShardedIrreplaceable(_Irreplaceable, _Sharded):
    pass


_KINDS = {  # by (is sharded, is replaceable)
    (False, True): BatchSampler,
    (False, False): _Irreplaceable,
    (True, True): _Sharded,
    (True, False): _ShardedIrreplaceable,
}
_SAMPLERS_ATTRIBUTES = (
    "dataset epoch num_replicas num_samples rank seed shuffle total_size".split()  # noqa: SIM905
)
