"""Samplers that balance classes, sources or lengths."""

import math
from collections.abc import Sized
from typing import Any, Self

import numpy as np
import torch
from jax import Array

from jaxsample import streams
from jaxsample._wide import Wide
from jaxsample.streams._balanced import number_classes
from torch_compat._addressing.state import digest
from torch_compat._bridge.dlpack import to_host
from torch_compat._reading.reader import Chunking, Reader
from torch_compat._samplers.base import BatchSampler, Sampler


class BalancedSampler(Sampler):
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
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        classes = number_classes(labels)
        self._define(
            lambda: streams.Balanced(0, classes, num_samples, temperature=temperature),
            sampler="BalancedSampler",
            labels=digest(classes),
            temperature=str(float(temperature)),
        )


class MixtureSampler(Sampler):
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
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        parts = getattr(sources, "datasets", sources)
        sizes = [len(x) if isinstance(x, Sized) and getattr(x, "ndim", 1) > 0 else x for x in parts]
        self._define(
            lambda: streams.Mixture(0, sizes, to_host(proportions), num_samples),
            sampler="MixtureSampler",
        )
        self._configuration |= {
            "sizes": digest(list(map(int, sizes))),
            "proportions": digest(to_host(proportions)),
        }


class _WholeBatches(Sampler):
    """A sampler for `DataLoader(batch_sampler=...)`, whose every item is a list of indices.

    Ranks get whole batches, and `len`, `seek` and the saved state all count batches.
    """

    batch_size = None  # tells Accelerate that sizes may vary

    def _chunk_batches_of(self, size: int) -> None:
        """About as many indices in a chunk as other samplers have."""
        self._chunking = Chunking(max(Chunking().piece // size, 1))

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
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        classes = number_classes(labels)
        self._define(
            lambda: streams.BalancedBatches(0, classes, classes_per_batch, per_class, num_batches),
            sampler="BalancedBatchSampler",
            labels=digest(classes),
        )
        self._configuration |= {
            "classes_per_batch": int(classes_per_batch),
            "per_class": int(per_class),
        }
        self._chunk_batches_of(int(classes_per_batch) * int(per_class))


class BucketBatchSampler(_WholeBatches):
    """Batches under a budget of padded tokens, with each item once: see `js.streams.Bucketed`.

    To give all ranks equally many batches, `shard` splits the epoch's last batch among those
    that would be idle. An item repeats only if there are more of them than it has items.

    Examples:
        >>> sorted(map(sorted, tc.BucketBatchSampler([2, 9, 3, 10], 10, num_buckets=2, seed=0)))
        [[0, 2], [1], [3]]
    """

    _order: streams.Bucketed

    def __init__(
        self,
        lengths: Any,
        max_tokens: int,
        generator: torch.Generator | None = None,
        *,
        num_buckets: int = 16,
        max_batch_size: int | None = None,
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        lengths = to_host(lengths)
        self._define(
            lambda: streams.Bucketed(
                0, lengths, max_tokens, num_buckets=num_buckets, max_batch_size=max_batch_size
            ),
            sampler="BucketBatchSampler",
        )
        self._configuration |= {"lengths": digest(lengths), "shapes": digest(self.shapes)}
        self._chunk_batches_of(max(size for size, _ in self.shapes))

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each bucket's (batch size, padded length). Pad to these, and few shapes compile."""
        return self._order.shapes

    def _read(self, reader: Reader, first: int, count: int) -> np.ndarray:
        last, (replicas, rank, pad, _) = self._order.length - 1, self._share
        if self._is_endless or not pad or first + (count - 1) * replicas < last:
            return reader.read(_filled, first, count)
        (items,) = reader.read(_filled, last, 1)  # which has no padding, being one of the largest
        own = first + (count - 1) * replicas
        piece = items[(own - last) % len(items) :: replicas - (last - (own - rank))]
        rows = [reader.read(_filled, first, count - 1)] if count > 1 else []
        return np.vstack([*rows, np.pad(piece, (0, len(items) - len(piece)), constant_values=-1)])

    def batched(self, batch_size: int, drop_last: bool = False, **options: Any) -> BatchSampler:
        """Lists of batches, as for gradient accumulation."""
        if options.get("tensors"):
            raise TypeError("batches of different sizes do not make a tensor")
        return super().batched(batch_size, drop_last, **options)

    def _as_python(self, items: np.ndarray) -> list[Any]:
        return [row[row >= 0].tolist() for row in items]


def _filled(stream: streams.Bucketed, opened: Any, position: Wide) -> Array:
    indices, mask, _ = stream._fill(opened[1], stream.at(opened[1], position))
    return (indices + 1) * mask - 1
