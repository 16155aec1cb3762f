"""Orders, which say what item a sampler yields at each position of an epoch.

An `Order` wraps a jaxsample stream, together with the fields that identify it in a saved state.
A pass gets its order as it starts, and later changes to the sampler's data do not affect that
order. The exceptions are the orders over priorities and growing episodes, which read live data.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from jaxsample._interop import Chunking, read_array
from jaxsample.streams import Sequential, Stream
from torch_compat._bridge.dlpack import to_host
from torch_compat._bridge.runtime import on_private_cpu
from torch_compat._iteration.reader import Reader
from torch_compat._sampler_state.shards import ShardSpec
from torch_compat._sampler_state.state import State, digest
from torch_compat._tuning import MAX_EPOCHS_PER_BLOCK, MAX_WEIGHTS_COMPARED_PER_ITEM

PLACEHOLDER_SEED = 0
"""The seed to build an order's stream with. Each pass replaces it with its own, in a `Reader`."""


class OpenPass(Protocol):
    """What an order needs of a `Pass` that is reading it."""

    def discard_unread(self) -> None: ...


def build_on_host(build: Callable[[], Stream]) -> Stream:
    """Return `build()` with NumPy arrays, so that unpickling the stream starts no JAX backend."""
    with on_private_cpu():
        return jax.device_get(build())


def read_keys(keys: Any) -> np.ndarray:
    """Copy a sequence of dataset keys into an array: int64 if they fit, and otherwise objects."""
    with contextlib.suppress(ValueError, RuntimeError):  # The keys may differ in shape.
        array = np.asarray(read_array(to_host(keys)))
        if array.ndim == 1 and array.dtype.kind in "iu" and array.max(initial=0) < 2**63:
            return array.astype(np.int64)
    return np.fromiter((keys[i] for i in range(len(keys))), object, len(keys))


class Order:
    """The order of a stream's indices, or an empty order if the stream is None.

    Attributes:
        fields: The values that a saved state must agree with.
        length: The number of positions in an epoch.
        chunking: How many positions one call to JAX computes.
        is_ragged: Whether the items are lists of different lengths.
    """

    chunking = Chunking()
    is_ragged = False

    def __init__(self, stream: Stream | None, **fields: Any) -> None:
        self.stream, self.fields = stream or Sequential(1), fields
        self.length = stream.length if stream else 0

    @functools.cached_property
    def description(self) -> State:
        """The fields and the length as a state holds them, with a digest in place of each array."""
        fields = self.fields | {"length": self.length}
        return {name: digest(x) if isinstance(x, np.ndarray) else x for name, x in fields.items()}

    @functools.cached_property
    def refresh_interval(self) -> int:
        """How many items an endless pass yields before it reads the sampler's data again.

        It is a whole number of epochs, and enough of them to spread the cost of comparing the
        largest array with its earlier copy.
        """
        largest = max(
            (x.size for x in self.fields.values() if isinstance(x, np.ndarray)), default=1
        )
        return self.length * -(-largest // (MAX_WEIGHTS_COMPARED_PER_ITEM * self.length))

    def is_same_as(self, other: "Order") -> bool:
        """Return whether both orders are over the same data.

        Orders that hold arrays are compared by identity, because a sampler reuses such an order
        for as long as its arrays are unchanged.
        """
        has_arrays = any(isinstance(x, np.ndarray) for x in self.fields.values())
        return self is other or (not has_arrays and self.description == other.description)

    def block_size(self, batch_size: int | None) -> int:
        """Return how many items to compute at a time. A larger batch is still computed whole."""
        return min(self.chunking.size, MAX_EPOCHS_PER_BLOCK * self.length)

    def read(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        """Return this rank's next `count` items, of which the first is at position `first`."""
        if type(self.stream) is Sequential:  # This needs no JAX, so it compiles nothing.
            return reader.positions(first, count)
        return reader.indices(first, count)

    def as_python(self, items: np.ndarray) -> list[Any]:
        """Convert the result of `read` into the objects that the sampler yields."""
        return items.tolist()

    def sort_keys(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        """Return, for each index that `read` gives, a number that sorts it into the global order.

        The number is negative if the index is padding.
        """
        positions = first + shard.replicas * np.arange(count)
        return np.where(positions < self.stream.length, positions, -1)

    # An order that owns data, and changes it while passes read it, overrides the methods below.

    def save_data(self) -> State:
        """Return the fields that hold the data itself in a saved state."""
        return {}

    def restore_data(self, state: State) -> None:
        """Replace the data with what `save_data` put in `state`."""

    def track_pass(self, open_pass: OpenPass) -> None:
        """Remember a pass that must discard its unread items whenever the data changes."""


class ListedOrder(Order):
    """An order over the array `items`, which the stream's indices select from."""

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
        # Fewer positions go in a chunk, so that it holds about as many indices as usual.
        self.chunking = Chunking(max(Chunking().piece_size // width, 1))

    def sort_keys(self, reader: Reader, first: int, count: int, shard: ShardSpec) -> np.ndarray:
        batch_keys = super().sort_keys(reader, first, count, shard)
        return (batch_keys[:, None] * self.width + np.arange(self.width)).ravel()
