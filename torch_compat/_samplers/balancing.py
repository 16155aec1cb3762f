"""Samplers that balance classes, sources or lengths."""

import math
from collections.abc import Sized
from typing import Any, Self

import numpy as np
import torch

from jaxsample import streams
from jaxsample._interop import buckets_kernel, number_classes, share_last_batch
from torch_compat._addressing.seeds import SeedLike
from torch_compat._addressing.shards import ShardSpec
from torch_compat._addressing.state import digest
from torch_compat._bridge.dlpack import to_host
from torch_compat._reading.orders import BatchOrder, Order, build_on_host
from torch_compat._reading.reader import Reader
from torch_compat._samplers.fixed import FixedSampler


class BalancedSampler(FixedSampler[int]):
    """Classes in proportion to `count ** (1 / temperature)`: see `js.streams.Balanced`.

    Examples:
        >>> labels = ["rare"] + ["common"] * 9
        >>> list(tc.BalancedSampler(labels, seed=0)).count(0)
        5
    """

    def __init__(
        self,
        labels: Any,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        temperature: float = math.inf,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        stream, classes = None, np.empty(0)
        if not _is_empty_split(labels, num_samples):
            classes = number_classes(labels)
            stream = build_on_host(
                lambda: streams.Balanced(0, classes, num_samples, temperature=temperature)
            )
        self._fixed = Order(
            stream,
            sampler="BalancedSampler",
            labels=digest(classes),
            temperature=str(float(temperature)),
        )


class MixtureSampler(FixedSampler[int]):
    """Indices into a `ConcatDataset` in given proportions: see `js.streams.Mixture`.

    `sources` is the `ConcatDataset` itself, its datasets, or their sizes.
    """

    def __init__(
        self,
        sources: Any,
        proportions: Any,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        parts = getattr(sources, "datasets", sources)
        sizes = [len(x) if isinstance(x, Sized) and getattr(x, "ndim", 1) > 0 else x for x in parts]
        stream = None
        if any(sizes) or num_samples is not None:
            stream = build_on_host(
                lambda: streams.Mixture(0, sizes, to_host(proportions), num_samples)
            )
        self._fixed = Order(
            stream,
            sampler="MixtureSampler",
            sizes=digest(list(map(int, sizes))),
            proportions=digest(np.asarray(to_host(proportions), np.float64)),
        )


class _WholeBatches(FixedSampler[list[int]]):
    """A sampler for `DataLoader(batch_sampler=...)`, whose every item is a list of indices.

    Ranks get whole batches, and `len`, `seek` and the saved state all count batches.
    """

    batch_size = None  # tells Accelerate that sizes may vary

    @property
    def sampler(self) -> Self:
        """Where trainers look for `set_epoch`."""
        return self


class BalancedBatchSampler(_WholeBatches):
    """A few items from each of several classes: see `js.streams.BalancedBatches`."""

    def __init__(
        self,
        labels: Any,
        classes_per_batch: int,
        per_class: int,
        num_batches: int | None = None,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        stream, classes = None, np.empty(0)
        if not _is_empty_split(labels, num_batches):
            classes = number_classes(labels)
            stream = build_on_host(
                lambda: streams.BalancedBatches(
                    0, classes, classes_per_batch, per_class, num_batches
                )
            )
        self._fixed = BatchOrder(
            stream,
            int(classes_per_batch) * int(per_class),
            sampler="BalancedBatchSampler",
            labels=digest(classes),
            classes_per_batch=int(classes_per_batch),
            per_class=int(per_class),
        )


class BucketBatchSampler(_WholeBatches):
    """Batches under a budget of padded tokens, with each item once: see `js.streams.Bucketed`.

    To give all ranks equally many batches, `shard` splits the epoch's last batch among those
    that would be idle. An item repeats only if there are more of them than it has items.

    Examples:
        >>> sorted(map(sorted, tc.BucketBatchSampler([2, 9, 3, 10], 10, num_buckets=2, seed=0)))
        [[0, 2], [1], [3]]
    """

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        generator: torch.Generator | None = None,
        *,
        num_buckets: int = 16,
        max_batch_size: int | None = None,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        lengths = to_host(lengths)
        stream: Any = None
        if not _is_empty_split(lengths, None):
            stream = build_on_host(
                lambda: streams.Bucketed(
                    0, lengths, max_tokens, num_buckets=num_buckets, max_batch_size=max_batch_size
                )
            )
        self._shapes = stream.shapes if stream else ()
        self._fixed = _BucketOrder(
            stream,
            max((size for size, _ in self.shapes), default=1),
            sampler="BucketBatchSampler",
            lengths=digest(np.asarray(lengths, np.float64)),
            shapes=digest(self.shapes),
        )

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each bucket's (batch size, padded length). Pad to these, and few shapes compile."""
        return self._shapes


class _BucketOrder(BatchOrder):
    """Rows of indices, in which -1 fills the slots that a batch leaves empty."""

    is_ragged = True

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        slots = self._own_slots_of_last(reader, first, count, shard)
        if slots is None:
            return reader.read(buckets_kernel, first, count)
        piece = reader.read(buckets_kernel, self.length - 1, 1)[0, slots]
        rows = [reader.read(buckets_kernel, first, count - 1)] if count > 1 else []
        return np.vstack([*rows, np.pad(piece, (0, self.width - len(piece)), constant_values=-1)])

    def as_python(self, items: np.ndarray) -> list[Any]:
        return [row[row >= 0].tolist() for row in items]

    def places(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        places = super().places(reader, first, count, shard).reshape(count, self.width)
        if not count:
            return places.ravel()
        if (slots := self._own_slots_of_last(reader, first, count, shard)) is not None:
            places[-1, : len(slots)] = (self.length - 1) * self.width + slots
        return places[self.read(reader, first, count, shard) >= 0]

    def _own_slots_of_last(
        self, reader: Reader, first: int, count: int, shard: ShardSpec
    ) -> np.ndarray | None:
        """This rank's piece of the epoch's last batch, which has no empty slot, if it is due."""
        position = first + (count - 1) * shard.replicas
        if reader.is_endless or not shard.pad or position < self.length - 1:
            return None
        first_slot, stride = share_last_batch(
            position, shard.rank, shard.replicas, self.length, self.width, may_be_empty=False
        )
        return np.arange(first_slot, self.width, stride)


def _is_empty_split(items: Any, length: int | None) -> bool:
    return length is None and getattr(items, "ndim", 1) == 1 and not len(items)
