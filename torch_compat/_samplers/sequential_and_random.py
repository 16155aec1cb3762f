"""torch's sequential and shuffling samplers, with torch's own arguments and attributes."""

from collections.abc import Sequence, Sized
from typing import Any, Self

import numpy as np
import torch
from torch.utils import data

from jaxsample import streams
from jaxsample._interop import MAX_STREAM_ITEMS, ArrayInput, read_count
from torch_compat._iteration.orders import PLACEHOLDER_SEED, ListedOrder, Order, read_keys
from torch_compat._sampler_state.seeds import SeedLike
from torch_compat._samplers.base import BuiltInSampler, read_flag, read_length


class SequentialSampler(BuiltInSampler[int], data.SequentialSampler):
    """The indices in order. Its `shard` does not pad unless asked to, as suits evaluation.

    Examples:
        >>> list(tc.SequentialSampler(range(5)).shard(2, 1))
        [1, 3]
    """

    seed, _is_seeded = 0, True  # The order needs no seed, but settings and item seeds do.
    _is_random = _pads_by_default = False
    _fields_that_vary_by_pass = "size", "length"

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

    As in torch, `num_samples` above the size chains shuffles, and each pass reads the size again.

    Examples:
        >>> sorted(tc.RandomSampler(range(5), seed=0))
        [0, 1, 2, 3, 4]
    """

    _fields_that_vary_by_pass = "size", "length"
    # Trainers replace torch's `RandomSampler` with one that all ranks agree on. A user's subclass
    # of this class is not one of torch's and is not replaced, so it takes the trainer's seed.
    _takes_a_trainers_seed = True

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        # `copy` and `pickle` call this without arguments, and must get the class they ask for.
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
        self._store_seed_or_generator(generator, seed)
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
        stream = kind(PLACEHOLDER_SEED, size, length) if length else None
        return Order(stream, sampler="RandomSampler", size=size, replacement=replacement)


class UnseededRandomSampler(RandomSampler, data.RandomSampler):
    """What `RandomSampler(...)` returns without `seed=`.

    It derives from torch's `RandomSampler`, so that trainers replace it, as they do torch's, with
    a sampler that all ranks agree on.
    """


class SubsetRandomSampler(BuiltInSampler[Any], data.SubsetRandomSampler):
    """The items of `indices`, shuffled. Each pass reads them again."""

    _fields_that_vary_by_pass = "indices", "length"
    _cached_order: ListedOrder | None = None
    # A copy of the Python sequence from which the cached order was made, if it was made from one.
    _cached_order_indices: Sequence[int] | None = None

    def __init__(
        self,
        indices: ArrayInput | Sequence[Any],
        generator: torch.Generator | None = None,
        *,
        seed: SeedLike | None = None,
    ) -> None:
        self._store_seed_or_generator(generator, seed)
        self.indices: Any = indices

    def _epoch_length(self) -> int:
        return len(self.indices)

    def _current_order(self) -> Order:
        # Comparing a list of integers takes far less time than converting it.
        indices, cached = self.indices, self._cached_order
        is_python_ints = (
            type(indices) in (list, tuple, range) and indices and type(indices[0]) is int
        )
        if cached and is_python_ints and indices == self._cached_order_indices:
            return cached
        keys = read_keys(indices)
        if not cached or keys.dtype == object or not np.array_equal(keys, cached.items):
            stream = streams.Shuffled(PLACEHOLDER_SEED, len(keys)) if len(keys) else None
            cached = ListedOrder(keys, stream, sampler="SubsetRandomSampler", indices=keys)
        indices_copy = indices[:] if is_python_ints else None
        self._cached_order, self._cached_order_indices = cached, indices_copy
        return cached
