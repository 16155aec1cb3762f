"""Samplers that balance classes, sources or lengths."""

import math
from collections.abc import Collection, Hashable, Iterable, Sized
from typing import Any, Self

import numpy as np
import torch
from torch.utils import data

from jaxsample import streams
from jaxsample._interop import ArrayInput, buckets_kernel, number_classes, share_last_batch
from torch_compat._bridge.dlpack import to_host
from torch_compat._iteration.orders import PLACEHOLDER_SEED, BatchOrder, Order, build_on_host
from torch_compat._iteration.reader import Reader
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._sampler_state.state import digest
from torch_compat._samplers.fixed_order import FixedSampler


class BalancedSampler(FixedSampler[int]):
    """Classes in proportion to `count ** (1 / temperature)`: see `js.streams.Balanced`.

    Examples:
        >>> labels = ["rare"] + ["common"] * 9
        >>> list(tc.BalancedSampler(labels, seed=0)).count(0)
        5
    """

    def __init__(
        self,
        labels: ArrayInput | Collection[Hashable],
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        temperature: float = math.inf,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        stream, classes = None, np.empty(0)
        if not _is_empty_split(labels, num_samples):
            classes = number_classes(labels)
            stream = build_on_host(
                lambda: streams.Balanced(
                    PLACEHOLDER_SEED, classes, num_samples, temperature=temperature
                )
            )
        self._fixed_order = Order(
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
        sources: data.ConcatDataset[Any] | Iterable[object],
        proportions: ArrayInput,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        parts: Any = getattr(sources, "datasets", sources)
        # A zero-dimensional tensor or array is a size, although its class has `__len__`.
        sizes = [len(x) if isinstance(x, Sized) and getattr(x, "ndim", 1) > 0 else x for x in parts]
        stream = None
        if any(sizes) or num_samples is not None:
            stream = build_on_host(
                lambda: streams.Mixture(PLACEHOLDER_SEED, sizes, to_host(proportions), num_samples)
            )
        self._fixed_order = Order(
            stream,
            sampler="MixtureSampler",
            sizes=digest(list(map(int, sizes))),
            proportions=digest(np.asarray(to_host(proportions), np.float64)),
        )


class _WholeBatchSampler(FixedSampler[list[int]]):
    """A sampler for `DataLoader(batch_sampler=...)`, whose every item is a list of indices.

    Ranks get whole batches, and `len`, `seek` and the saved state all count batches.
    """

    batch_size = None  # This tells Accelerate that the batches may differ in size.

    @property
    def sampler(self) -> Self:
        """This sampler itself, because trainers call `batch_sampler.sampler.set_epoch`."""
        return self


class BalancedBatchSampler(_WholeBatchSampler):
    """A few items from each of several classes: see `js.streams.BalancedBatches`."""

    def __init__(
        self,
        labels: ArrayInput | Collection[Hashable],
        classes_per_batch: int,
        per_class: int,
        num_batches: int | None = None,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        stream, classes = None, np.empty(0)
        if not _is_empty_split(labels, num_batches):
            classes = number_classes(labels)
            stream = build_on_host(
                lambda: streams.BalancedBatches(
                    PLACEHOLDER_SEED, classes, classes_per_batch, per_class, num_batches
                )
            )
        self._fixed_order = BatchOrder(
            stream,
            int(classes_per_batch) * int(per_class),
            sampler="BalancedBatchSampler",
            labels=digest(classes),
            classes_per_batch=int(classes_per_batch),
            per_class=int(per_class),
        )


class BucketBatchSampler(_WholeBatchSampler):
    """Batches under a budget of padded tokens, with each item once: see `js.streams.Bucketed`.

    To give all ranks equally many batches, `shard` splits the epoch's last batch between the rank
    that it falls to and the ranks that would be idle. An item is repeated only if those ranks
    outnumber the items in that batch.

    Examples:
        >>> sorted(map(sorted, tc.BucketBatchSampler([2, 9, 3, 10], 10, num_buckets=2, seed=0)))
        [[0, 2], [1], [3]]
    """

    def __init__(
        self,
        lengths: ArrayInput,
        max_tokens: int,
        generator: torch.Generator | None = None,
        *,
        num_buckets: int = 16,
        max_batch_size: int | None = None,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        lengths = to_host(lengths)
        stream: Any = None
        if not _is_empty_split(lengths, length=None):
            stream = build_on_host(
                lambda: streams.Bucketed(
                    PLACEHOLDER_SEED,
                    lengths,
                    max_tokens,
                    num_buckets=num_buckets,
                    max_batch_size=max_batch_size,
                )
            )
        self._bucket_shapes = stream.shapes if stream else ()
        self._fixed_order = _BucketOrder(
            stream,
            max((size for size, _ in self.shapes), default=1),
            sampler="BucketBatchSampler",
            lengths=digest(np.asarray(lengths, np.float64)),
            shapes=digest(self.shapes),
        )

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each bucket's (batch size, padded length). Pad to these so that few shapes compile."""
        return self._bucket_shapes


class _BucketOrder(BatchOrder):
    """An order of batches as rows of indices, with -1 in the slots that a batch leaves empty."""

    is_ragged = True

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        slots = self._slots_of_last_batch(reader, first, count, shard)
        if slots is None:
            return reader.read(buckets_kernel, first, count)
        # The last row is this rank's piece of the epoch's last batch, padded to the full width.
        piece = reader.read(buckets_kernel, self.length - 1, 1)[0, slots]
        rows = [reader.read(buckets_kernel, first, count - 1)] if count > 1 else []
        return np.vstack([*rows, np.pad(piece, (0, self.width - len(piece)), constant_values=-1)])

    def as_python(self, items: np.ndarray) -> list[Any]:
        return [row[row >= 0].tolist() for row in items]

    def sort_keys(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        keys = super().sort_keys(reader, first, count, shard).reshape(count, self.width)
        if not count:
            return keys.ravel()
        if (slots := self._slots_of_last_batch(reader, first, count, shard)) is not None:
            # The indices of this rank's piece sort by their slots in the epoch's last batch.
            keys[-1, : len(slots)] = (self.length - 1) * self.width + slots
        return keys[self.read(reader, first, count, shard) >= 0]

    def _slots_of_last_batch(
        self, reader: Reader, first: int, count: int, shard: ShardSpec
    ) -> np.ndarray | None:
        """Return the slots of the epoch's last batch that this rank reads as its final row.

        The result is None if that batch is not split between ranks, or if these `count` rows end
        before it. The last batch is always full, so none of the slots is empty.
        """
        position = first + (count - 1) * shard.replicas
        if reader.is_endless or not shard.pad or position < self.length - 1:
            return None
        first_slot, stride = share_last_batch(
            position, shard.rank, shard.replicas, self.length, self.width, may_be_empty=False
        )
        return np.arange(first_slot, self.width, stride)


def _is_empty_split(items: Any, length: int | None) -> bool:
    """Return whether there are no items and no length was asked for, so nothing is yielded."""
    return length is None and getattr(items, "ndim", 1) == 1 and not len(items)
