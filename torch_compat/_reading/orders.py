"""What a pass reads. An order is fixed as the pass starts, whatever then happens to the data."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from jaxsample._interop import Chunking, read_array
from jaxsample.streams import Sequential, Stream
from torch_compat._addressing.shards import ShardSpec
from torch_compat._addressing.state import State, digest
from torch_compat._bridge.dlpack import to_host
from torch_compat._bridge.runtime import on_private_cpu
from torch_compat._reading.reader import Reader
from torch_compat._tuning import MAX_EPOCHS_PER_BLOCK, MAX_WEIGHTS_COMPARED_PER_ITEM


class Watcher(Protocol):
    def discard_unread(self) -> None: ...


def build_on_host(build: Callable[[], Stream]) -> Stream:
    """A stream whose arrays are NumPy's, so that unpickling it starts no backend."""
    with on_private_cpu():
        return jax.device_get(build())


def read_keys(keys: Any) -> np.ndarray:
    """A copy of a sequence of dataset keys: int64 if they are integers, and otherwise objects."""
    with contextlib.suppress(ValueError, RuntimeError):  # keys of different shapes
        array = np.asarray(read_array(to_host(keys)))
        if array.ndim == 1 and array.dtype.kind in "iu" and array.max(initial=0) < 2**63:
            return array.astype(np.int64)
    return np.fromiter((keys[place] for place in range(len(keys))), object, len(keys))


class Order:
    """The indices of a stream, or of an empty split if it is None.

    `fields` are what a saved state must agree with. An array among them is saved as its digest.
    """

    chunking = Chunking()
    is_ragged = False  # its items are lists of different lengths

    def __init__(self, stream: Stream | None, **fields: Any) -> None:
        self.stream, self.fields = stream or Sequential(1), fields
        self.length = stream.length if stream else 0

    @functools.cached_property
    def description(self) -> State:
        fields = self.fields | {"length": self.length}
        return {name: digest(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()}

    @functools.cached_property
    def stretch(self) -> int:
        """How many items an endless pass yields before it reads its data anew: whole laps."""
        cost = max((x.size for x in self.fields.values() if isinstance(x, np.ndarray)), default=1)
        return self.length * -(-cost // (MAX_WEIGHTS_COMPARED_PER_ITEM * self.length))

    def is_same_as(self, other: "Order") -> bool:
        """Samplers keep an order over arrays for as long as those are unchanged."""
        has_arrays = any(isinstance(x, np.ndarray) for x in self.fields.values())
        return self is other or (not has_arrays and self.description == other.description)

    def block_size(self, batch_size: int | None) -> int:
        """How many items to compute at a time. A larger batch is computed whole."""
        return min(self.chunking.size, MAX_EPOCHS_PER_BLOCK * self.length)

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        """This rank's `count` items from the position `first` on."""
        if type(self.stream) is Sequential:  # needs no JAX, so it compiles nothing
            return reader.positions(first, count)
        return reader.indices(first, count)

    def as_python(self, items: np.ndarray) -> list[Any]:
        return items.tolist()

    def places(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        """For each index that `read` gives, a number that sorts it into the global order."""
        positions = first + shard.replicas * np.arange(count)
        return np.where(positions < self.stream.length, positions, -1)  # -1 marks padding

    # For orders whose data changes while they are read.

    def save(self) -> State:
        return {}

    def restore(self, state: State) -> None:
        pass

    def watch(self, watcher: Watcher) -> None:
        pass


class ListedOrder(Order):
    """`items`, in the order of a stream over their places."""

    def __init__(self, items: np.ndarray, stream: Stream | None, **fields: Any) -> None:
        super().__init__(stream, **fields)
        self.items = items

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        return self.items[super().read(reader, first, count, shard)]


class BatchOrder(Order):
    """An order whose every item is a list of up to `width` indices."""

    def __init__(self, stream: Stream | None, width: int, **fields: Any) -> None:
        super().__init__(stream, **fields)
        self.width = width
        self.chunking = Chunking(max(Chunking().piece // width, 1))  # as many indices as usual

    def places(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        batches = super().places(reader, first, count, shard)
        return (batches[:, None] * self.width + np.arange(self.width)).ravel()
