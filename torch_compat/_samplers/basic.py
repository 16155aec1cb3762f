"""torch's own samplers, with torch's own arguments."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from jaxsample import streams
from jaxsample._inputs import read_array, read_count
from jaxsample._wide import Wide, to_int
from jaxsample.streams._base import MAX_LENGTH
from torch_compat._addressing.state import digest
from torch_compat._bridge.dlpack import to_host
from torch_compat._reading.reader import Reader
from torch_compat._samplers.base import Sampler


class RandomSampler(Sampler):
    """Shuffled or, with `replacement`, uniform indices, in O(1) memory for up to 2**44 items.

    As in torch, `num_samples` above the size chains shuffles, and each pass reads the size anew.

    Examples:
        >>> sorted(tc.RandomSampler(range(5), seed=0))
        [0, 1, 2, 3, 4]
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        self.data_source, self._replacement = data_source, _read_flag(replacement, "replacement")
        self._length = None if num_samples is None else _read_length(num_samples)
        self._size = -1
        self._stream()

    @property
    def replacement(self) -> bool:
        return self._replacement

    def _stream(self) -> streams.Stream:
        if (size := _size_of(self.data_source, "data_source")) != self._size:
            kind = streams.Uniform if self.replacement else streams.Shuffled
            self._define(
                lambda: kind(0, size, self._length),
                sampler="RandomSampler",
                size=size,
                replacement=self.replacement,
            )
            self._size = size
        return self._order


class SubsetRandomSampler(Sampler):
    """The integers in `indices`, shuffled."""

    def __init__(
        self, indices: Any, generator: torch.Generator | None = None, *, seed: Any = None
    ) -> None:
        super().__init__(generator, seed)
        size = _size_of(indices, "indices")
        array = np.asarray(read_array(to_host(indices)))
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.max() >= 2**63:
            raise TypeError(
                f"indices must be a vector of int64, got {array.dtype}{list(array.shape)}"
            )
        self._indices = array.astype(np.int64)
        self._define(
            lambda: streams.Shuffled(0, size),
            sampler="SubsetRandomSampler",
            indices=digest(self._indices),
        )

    @property
    def indices(self) -> np.ndarray:
        """Read-only: for other indices, make another sampler."""
        return _read_only(self._indices)

    def _read(self, reader: Reader, first: int, count: int) -> np.ndarray:
        return self._indices[reader.indices(first, count)]


class WeightedRandomSampler(Sampler):
    """`num_samples` exact weighted draws an epoch, from up to 2**29 weights of any scale.

    Examples:
        >>> list(tc.WeightedRandomSampler([0, 1, 0], 3, seed=0))
        [1, 1, 1]
    """

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: torch.Generator | None = None,
        *,
        seed: Any = None,
    ) -> None:
        super().__init__(generator, seed)
        self._weights = np.array(read_array(to_host(weights)))
        length, replace = _read_length(num_samples), _read_flag(replacement, "replacement")
        self._define(
            lambda: streams.Weighted(0, length, weights=self._weights, replace=replace),
            sampler="WeightedRandomSampler",
            replacement=replace,
        )
        self._configuration |= {"size": len(self._weights), "weights": digest(self._weights)}

    @property
    def replacement(self) -> bool:
        return self._configuration["replacement"]

    @property
    def weights(self) -> np.ndarray:
        """Read-only: for other weights, make another sampler."""
        return _read_only(self._weights)


class DistributedSampler(Sampler, data.DistributedSampler):  # type: ignore[override]
    """One rank's share of a shuffled or sequential order.

    Shuffled, it equals `RandomSampler(dataset, seed=seed).shard(num_replicas, rank)`. Ranks are
    evened out by dropping the tail with `drop_last`, or else by repeating the first items;
    with `pad=False`, they yield each item exactly once between them.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: Any = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        super().__init__(None, seed)
        size, self._shuffle = _size_of(dataset, "dataset"), bool(shuffle)
        self._dataset = dataset
        self._define(
            lambda: streams.Shuffled(0, size) if shuffle else streams.Sequential(size),
            sampler="DistributedSampler",
            size=size,
            shuffle=self._shuffle,
        )
        self._take_share(num_replicas, rank, pad, bool(drop_last))

    @property
    def dataset(self) -> Sized:  # type: ignore[override]
        return self._dataset

    @property
    def shuffle(self) -> bool:  # type: ignore[override]
        return self._shuffle

    @property
    def drop_last(self) -> bool:  # type: ignore[override]
        return self._share.drop

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """What all ranks together yield in an epoch."""
        is_even = self._share.pad or self._share.drop
        return self.num_samples * self.num_replicas if is_even else self._order.length


class StreamSampler(Sampler):
    """Any `js.streams.Stream`, such as one of your own, with the stream's seed.

    A saved state must agree with the stream's class, length and seed, and with `name`. Put
    whatever else defines the order into `name`. The indices of `Bucketed` number its batches: for
    their items, use `BucketBatchSampler`.
    """

    def __init__(self, stream: streams.Stream, *, name: str = "") -> None:
        super().__init__(None, to_int(Wide(*stream._seed)))
        self._define(lambda: stream, sampler=type(stream).__name__, name=str(name))


def _size_of(items: Sized, name: str) -> int:
    if not (size := len(items)):
        raise ValueError(f"{name} is empty")
    return size


def _read_length(num_samples: int) -> int:
    return read_count(num_samples, "num_samples", 1, MAX_LENGTH)


def _read_flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def _read_only(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)
