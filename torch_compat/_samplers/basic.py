"""torch's sequential and shuffling samplers, with torch's own arguments and attributes."""

from collections.abc import Sized
from typing import Any, Self

import numpy as np
import torch
from torch.utils import data

from jaxsample import streams
from jaxsample._interop import MAX_STREAM_ITEMS, read_count
from torch_compat._addressing.seeds import SeedLike
from torch_compat._reading.orders import ListedOrder, Order, read_keys
from torch_compat._samplers.base import BuiltInSampler, read_flag, read_length


class SequentialSampler(BuiltInSampler[int], data.SequentialSampler):
    """The indices in order. Its `shard` does not pad unless asked to, as suits evaluation.

    Examples:
        >>> list(tc.SequentialSampler(range(5)).shard(2, 1))
        [1, 3]
    """

    seed, _is_seeded = 0, True  # for settings and item seeds
    _is_random = _pads_by_default = False
    _changing_fields = "size", "length"

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def _epoch_length(self) -> int:
        return len(self.data_source)

    def _current_order(self) -> Order:
        size = self._epoch_length()
        stream = streams.Sequential(size) if size else None
        return Order(stream, sampler="SequentialSampler", size=size)


class RandomSampler(BuiltInSampler[int]):
    """Shuffled or, with `replacement`, uniform indices, in O(1) memory for up to 2**44 items.

    As in torch, `num_samples` above the size chains shuffles, and each pass reads the size anew.

    Examples:
        >>> sorted(tc.RandomSampler(range(5), seed=0))
        [0, 1, 2, 3, 4]
    """

    _changing_fields = "size", "length"
    # Trainers replace a subclass of torch's sampler, but not of ours. So it takes their seed.
    _takes_a_trainers_seed = True

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        is_unseeded = bool(arguments or options) and options.get("seed") is None
        kind: Any = UnseededRandomSampler if cls is RandomSampler and is_unseeded else cls
        return super().__new__(kind)

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        self.data_source, self.replacement = data_source, read_flag(replacement, "replacement")
        self._num_samples = None if num_samples is None else read_length(num_samples)
        if not self.num_samples:
            raise ValueError("data_source is empty")
        if num_samples is None:
            read_count(len(data_source), "size", 0, MAX_STREAM_ITEMS)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    @num_samples.setter
    def num_samples(self, count: int) -> None:
        self._num_samples = read_length(count)

    def _epoch_length(self) -> int:
        return self.num_samples

    def _current_order(self) -> Order:
        size, length = len(self.data_source), self._epoch_length()
        replacement = bool(self.replacement)
        if length and not size:
            raise ValueError("data_source is empty")
        kind = streams.Uniform if replacement else streams.Shuffled
        stream = kind(0, size, length) if length else None
        return Order(stream, sampler="RandomSampler", size=size, replacement=replacement)


class UnseededRandomSampler(RandomSampler, data.RandomSampler):
    """Being torch's `RandomSampler` lets trainers replace it with one that all ranks agree on."""


class SubsetRandomSampler(BuiltInSampler[Any], data.SubsetRandomSampler):
    """The items of `indices`, shuffled. Each pass reads them anew."""

    _changing_fields = "indices", "length"
    _cached_order: ListedOrder | None = None
    _cached_from: Any = None

    def __init__(
        self,
        indices: Any,
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._take_seed(generator, seed)
        self.indices = indices

    def _epoch_length(self) -> int:
        return len(self.indices)

    def _current_order(self) -> Order:
        # Comparing a list of integers takes far less time than converting it.
        indices, cached = self.indices, self._cached_order
        is_plain = type(indices) in (list, tuple, range) and indices and type(indices[0]) is int
        if cached and is_plain and indices == self._cached_from:
            return cached
        keys = read_keys(indices)
        if not cached or keys.dtype == object or not np.array_equal(keys, cached.items):
            stream = streams.Shuffled(0, len(keys)) if len(keys) else None
            cached = ListedOrder(keys, stream, sampler="SubsetRandomSampler", indices=keys)
        self._cached_order, self._cached_from = cached, indices[:] if is_plain else None
        return cached
